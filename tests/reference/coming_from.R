# Writes coming_from.json, the answers for test_coming_from.py. Run it in this folder.
suppressMessages(for (each in c("mgcv", "nlme", "lme4", "glmmTMB", "fixest", "survival", "flexsurv")) library(each, character.only = TRUE))
set.seed(1)
n <- 240
d <- data.frame(x = round(runif(n), 3), z = round(runif(n), 3), g = rep(0:19, each = 12), t = rep(0:11, 20),
                f = sample(c("a", "b", "c"), n, TRUE), w = sample(1:3, n, TRUE), rate = round(runif(n, 0.02, 0.2), 3))
u <- rnorm(20, sd = 0.6)[d$g + 1]
curve <- sin(5 * d$x)
life <- rweibull(n, 1.4) / exp((curve + d$z) / 1.4)
end <- runif(n, 0.5, 3)
d <- transform(
  d,
  y = round(curve + 2 * z^2 + 3 * (x - 0.5) * (z - 0.5) + rnorm(n, sd = 0.3), 3),
  grouped = round(1 + x + u + rnorm(20)[g + 1] * z + rnorm(n, sd = 0.2 + 0.2 * (f == "b") + 0.4 * (f == "c")), 3),
  mapped = round(x + sin(pi * g / 10) + rnorm(n, sd = 0.7), 3),
  serial = round(curve + c(replicate(20, arima.sim(list(ar = 0.6), 12, sd = 0.4))), 3),
  count = rnbinom(n, mu = exp(1 + curve), size = 3),
  amount = round(rTweedie(exp(curve), p = 1.5, phi = 1), 3),
  share = round(rbeta(n, 12 * plogis(curve), 12 * plogis(-curve)), 3),
  skewed = round(x + 0.5 * sinh(asinh(rnorm(n)) + 0.2 + 0.6 * z), 3),
  choice = apply(cbind(0, curve, 2 * x - 1) - log(matrix(rexp(3 * n), n)), 1, which.max) - 1,
  k = rbinom(n, 5, plogis(x - 1 + u)),
  yes = rbinom(n, 1, plogis(x - 1 + 2 * u)),
  time = round(pmin(life, end), 4), dead = 1 * (life < end)
)
d$positive <- round(exp(d$y / 2), 3)
table <- d
d <- transform(d, f = factor(f), g = factor(g))
rows <- c(4, 51, 120, 197, 230)

# The link-scale predictions for `rows`, in the first predictor.
of_gam <- function(formula, ...) {
  model <- gam(formula, data = d, method = "REML", ...)
  found <- predict(model, d[rows, ], se.fit = TRUE)
  list(eta = as.matrix(found$fit)[, 1], se = as.matrix(found$se.fit)[, 1], edf = sum(model$edf), model = model)
}
with_extra <- function(found, extra = function(model) NULL) c(found[names(found) != "model"], extra(found$model))
of_table <- function(estimate, covariance, ...) list(estimate = unname(estimate), se = unname(sqrt(diag(as.matrix(covariance)))), ...)
ring <- setNames(lapply(0:19, function(i) c((i - 1) %% 20, (i + 1) %% 20) + 1), 0:19)
answers <- list(
  select = with_extra(of_gam(y ~ s(x, bs = "ps", k = 20) + s(z, bs = "ps", k = 20) + s(rate, bs = "ps", k = 20), select = TRUE)),
  te = with_extra(of_gam(y ~ te(x, z, k = 6))),
  ti = with_extra(of_gam(y ~ s(x, bs = "cr") + s(z, bs = "cr") + ti(x, z, k = 5))),
  cc = with_extra(of_gam(mapped ~ s(as.numeric(g), bs = "cc", k = 10), knots = list(`as.numeric(g)` = c(1, 21)))),
  fs = with_extra(of_gam(grouped ~ x + s(z, g, bs = "fs", k = 5))),
  mrf = with_extra(of_gam(mapped ~ x + s(g, bs = "mrf", xt = list(nb = ring)))),
  nb = with_extra(of_gam(count ~ s(x), family = nb()), function(m) list(phi = m$family$getTheta(TRUE))),
  tw = with_extra(of_gam(amount ~ s(x), family = tw()), function(m) list(power = m$family$getTheta(TRUE), phi = m$reml.scale)),
  betar = with_extra(of_gam(share ~ s(x), family = betar()), function(m) list(phi = m$family$getTheta(TRUE))),
  shash = with_extra(of_gam(list(skewed ~ x, ~1, ~z, ~1), family = shash(b = 0, phiPen = 0)), function(m)
    list(quantiles = sapply(c(0.1, 0.5, 0.9), function(p) m$family$qf(rep(p, 5), fitted(m)[rows, ], 1, 1))))
)
model <- gam(list(choice ~ s(x), ~ s(x)), data = d, family = multinom(2))
answers$multinom <- list(p = predict(model, d[rows, ], type = "response"))
model <- gam(time ~ z + s(x), data = d, family = cox.ph(), weights = dead)
terms <- predict(model, d[rows, ], type = "terms", se.fit = TRUE)
answers$cox.ph <- of_table(coef(model)[1], vcov(model)[1, 1], curve = terms$fit[, 2], curve_se = terms$se.fit[, 2])
model <- bam(serial ~ s(x), data = d, rho = 0.6, AR.start = t == 0)
found <- predict(model, d[rows, ], se.fit = TRUE)
answers$bam <- list(eta = c(found$fit), se = c(found$se.fit), edf = sum(model$edf))
model <- gamlss::gamlss(skewed ~ x, nu.formula = ~z, family = gamlss.dist::SHASHo2, data = table, method = mixed(20, 200), trace = FALSE)
answers$gamlss <- list(mu = unname(coef(model)), nu = unname(coef(model, "nu")))

model <- lmer(grouped ~ x + z + (1 + z | g), d, control = lmerControl(optimizer = "bobyqa"))
answers$lmer <- list(vcov = as.matrix(vcov(model)), population = predict(model, d[rows, ], re.form = NA),
                     refit = unname(fixef(refit(model, d$mapped))))
model <- lmer(grouped ~ x + (1 | g), d)
resamples <- bootMer(model, function(m) c(fixef(m), sigma(m)), 1000, seed = 1)$t
answers$bootMer <- list(mean = colMeans(resamples), sd = apply(resamples, 2, sd))
of_glmer <- function(formula, nodes) {
  model <- glmer(formula, d, binomial, nAGQ = nodes)
  of_table(fixef(model), vcov(model), sd = sqrt(c(VarCorr(model)$g)))
}
answers$glmer <- of_glmer(cbind(k, 5 - k) ~ x + (1 | g), 1)
d$trio <- (seq_len(n) - 1) %/% 3
model <- glmer(yes ~ x + (1 | trio), d, binomial, nAGQ = 25)
answers$nAGQ <- of_table(fixef(model), vcov(model), sd = sqrt(c(VarCorr(model)$trio)))
model <- gls(grouped ~ x, d, corCompSymm(form = ~ 1 | g), varIdent(form = ~ 1 | f))
answers$varIdent <- of_table(coef(model), vcov(model), sigma = unname((model$sigma / varWeights(model$modelStruct$varStruct))[rows]))
model <- glmmTMB(positive ~ x + z, d, family = lognormal())
answers$lognormal <- list(mean = predict(model, d[rows, ], type = "response"))
model <- lm(log(positive) ~ x + z, d)
answers$log_lm <- of_table(coef(model), vcov(model), sigma = sigma(model))
model <- feols(grouped ~ x + z | g + t, d, vcov = "iid")
answers$feols <- of_table(coef(model), vcov(model), clustered = unname(se(model, cluster = ~g)))
model <- lm(y ~ ordered(f), d)
answers$contr.poly <- of_table(coef(model), vcov(model))

model <- coxph(Surv(time, dead) ~ z + tt(z), d, tt = function(z, t, ...) z * log(t))
at <- cbind(1, log(c(0.2, 0.5, 1)))
answers$tt <- of_table(c(at %*% coef(model)), at %*% vcov(model) %*% t(at))
model <- coxph(Surv(time, dead) ~ x + z, d[rep(seq_len(n), d$w), ])
answers$repeated <- of_table(coef(model), vcov(model), log_likelihood = model$loglik[2])
model <- flexsurvspline(Surv(time, dead) ~ z, data = d, k = 2, bhazard = rate)
answers$bhazard <- of_table(coef(model)["z"], vcov(model)["z", "z"],
                            survival = summary(model, data.frame(z = 0.5), t = c(0.2, 0.5, 1), ci = FALSE)[[1]]$est)

packages <- c("mgcv", "gamlss", "nlme", "lme4", "glmmTMB", "fixest", "survival", "flexsurv")
versions <- lapply(setNames(nm = packages), function(each) as.character(packageVersion(each)))
jsonlite::write_json(c(list(versions = versions, table = as.list(table), rows = rows - 1), answers), "coming_from.json",
                     digits = I(7), auto_unbox = TRUE)
