# Writes brms.json, the posteriors for test_coming_from.py. Run it in this folder, after coming_from.R.
suppressMessages(library(brms))
answers <- jsonlite::read_json("coming_from.json", simplifyVector = TRUE)
d <- as.data.frame(answers$table)
new <- d[answers$rows + 1, ]
run <- function(formula, priors) brm(formula, d, prior = priors, chains = 2, iter = 4000, warmup = 1000, seed = 1, refresh = 0)
moments <- function(draws) list(mean = unname(colMeans(draws)), sd = unname(apply(draws, 2, sd)))
parameters <- function(model) lapply(as.data.frame(model, variable = "^(b|sd|cor)_", regex = TRUE), function(x) c(mean(x), sd(x)))

# `0 + Intercept` puts the intercept's prior at zero, and not at the covariates' means.
one <- run(
  bf(grouped ~ 0 + Intercept + x + z + (1 + z | g), sigma ~ 0 + Intercept + f),
  prior(student_t(3, 0.5, 0.1), class = b) + prior(normal(0, 0.2), coef = x) + prior(normal(0, 0.5), coef = Intercept) +
    prior(normal(0, 0.5), class = sd) + prior(lkj(4), class = cor)
)
joint <- run(
  bf(count ~ x + (1 | p | g), zi ~ 0 + Intercept + z, family = zero_inflated_poisson()) + bf(yes ~ x + (1 | p | g), family = bernoulli()) +
    bf(time | cens(1 - dead) ~ z, family = exponential()),
  prior(normal(0, 1), class = sd, resp = count) + prior(normal(0, 1), class = sd, resp = yes) +
    prior("", class = Intercept, resp = count) + prior("", class = Intercept, resp = yes) + prior("", class = Intercept, resp = time) +
    prior(normal(0, 2), class = b, dpar = zi, resp = count)  # Under a flat one the posterior is improper.
)
jsonlite::write_json(
  list(version = as.character(packageVersion("brms")), one = parameters(one), epred = moments(posterior_epred(one, new)),
       predict = moments(posterior_predict(one, new)), elpd_loo = loo(one)$estimates[1, 1], joint = parameters(joint)),
  "brms.json", digits = I(5), auto_unbox = TRUE
)
