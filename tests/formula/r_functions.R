# Writes r_functions.json, the answers for test_functions.py. Run it in this folder.
library(splines)
library(mgcv)
set.seed(1)
n <- 90
table <- data.frame(x = round(rexp(n), 1), z = round(runif(n, 0, 1), 3), f = sample(c("a", "b", "c", "d"), n, TRUE),
                    g = sample(c("u", "v", "w"), n, TRUE))
table$y <- round(with(table, exp(-200 * (z - 0.3)^2) + sin(3 * z) * (f == "a") + log1p(x) + rnorm(n, sd = 0.1)), 3)
new <- data.frame(x = c(-1, 0.35, 2, 9), z = c(0.1, 0.3, 0.55, 0.9), f = c("a", "b", "c", "d"), g = "v")
linear <- c(
  "y ~ ns(x, df=4)", "y ~ ns(x, 1) + z", "y ~ ns(x, knots=c(0.5, 2), Boundary.knots=c(0.1, 3))", "y ~ bs(x, df=6)",
  "y ~ bs(x)", "y ~ bs(z, df=4, degree=1):g", "y ~ ns(z, 2)*g", "y ~ ns(z, df=3, Boundary.knots=c(0.2, 0.8))",
  "y ~ cut(z, 4)", "y ~ cut(x, c(-Inf, 0.5, 1, Inf))", "y ~ cut(x, breaks=c(-1, 0.5, 9), right=FALSE, include.lowest=TRUE)",
  "y ~ cut(z, 2, labels=c('low', 'high')):x", "y ~ ifelse(x > 1, z, -2)", "y ~ ifelse(z > 0.5, 'late', f)",
  "y ~ I(f %in% c('a', 'd')) + ifelse(x %in% c(0.1, 2), 1, z)", "y ~ g + z %in% g"
)
of_lm <- function(formula) {
  model <- lm(formula, table)
  list(formula = formula, coefficients = unname(coef(model)), names = names(coef(model)),
       predicted = unname(suppressWarnings(predict(model, if (grepl("cut.z", formula)) table else new)))[1:4])
}
of_gam <- function(formula, in_r = formula, ...) {
  model <- gam(as.formula(in_r), data = transform(table, f = factor(f)), method = "REML", ...)
  found <- predict(model, new, se.fit = TRUE)
  list(formula = formula, predicted = c(found$fit), se = c(found$se.fit), edf = sum(model$edf),
       statistic = unname(summary(model)$s.table[1, "F"]))
}
smooths <- list(
  fx = of_gam("y ~ s(z, bs='cr', k=6, fx=TRUE) + f"),
  sz = of_gam("y ~ s(z, bs='cr', k=15, double_penalty=false) + s(f, z, bs='sz', double_penalty=false) + I(log1p(abs(x)))",
              "y ~ s(z, bs='cr', k=15) + s(f, z, bs='sz', id=1) + I(log1p(abs(x)))"),
  ad = of_gam("y ~ s(z, bs='ad', double_penalty=false) + f + I(log1p(abs(x)))", "y ~ s(z, bs='ad') + f + I(log1p(abs(x)))",
              in.out = list(sp = c(1, 1e-2, 1e2, 1e5, 1e5), scale = 0.05))  # The default start ends at a worse optimum.
)
jsonlite::write_json(list(table = as.list(table), new = as.list(new), lm = lapply(linear, of_lm), gam = smooths),
                     "r_functions.json", digits = 8, auto_unbox = TRUE)
