# Writes r_answers.json: what R makes of generated formulas. Run it in this directory with `Rscript r_answers.R`.
suppressMessages({library(lme4); library(mgcv); library(jsonlite)})
set.seed(1)
n <- 144
d <- data.frame(
  x = round(runif(n, 0.5, 3), 2), z = round(rnorm(n), 2), k = sample(1:9, n, TRUE),
  f = sample(c("a", "b", "c"), n, TRUE), e = sample(c("u", "v"), n, TRUE), b = runif(n) < 0.5,
  o = sample(c("lo", "mid", "top"), n, TRUE), g = sample(LETTERS[1:9], n, TRUE), h = sample(letters[16:21], n, TRUE)
)
effect <- function(...) { cell <- interaction(..., drop = TRUE); rnorm(nlevels(cell))[cell] }
d$y <- with(d, round(sin(2 * x) + effect(g) + effect(h) + effect(g, h) / 2 + effect(g, f) / 2 +
                     z * (effect(g) + effect(h)) + x * (effect(g) + effect(o)) + rnorm(n) / 2, 2))
table <- d
for (name in c("f", "e", "g", "h")) d[[name]] <- factor(d[[name]])
d$o <- ordered(d$o)

pick <- function(...) sample(c(...), 1)
arithmetic <- function(depth) {
  if (depth == 0) return(pick("x", "z", "k", "k", "2", "3", "pi"))
  a <- arithmetic(depth - 1)
  b <- arithmetic(sample(depth, 1) - 1)
  switch(pick("infix", "infix", "infix", "infix", "sign", "brackets", "call", "power", "comparison"),
    infix = paste(a, pick("+", "-", "*", "*", "/", "%%", "%%", "%/%"), b),
    sign = paste0("-", a), brackets = sprintf("(%s)", a), power = paste0(a, pick("^2", "^-1", "**2")),
    call = sprintf("%s(%s)", pick("abs", "sin", "round", "floor", "ceiling", "sign", "tanh"), a),
    comparison = sprintf("(%s %s %s)", a, pick(">", "<=", "== 3 | z >", "> 1 & k !="), b))
}
side <- function(depth) {
  if (depth == 0) return(pick(rep(c("x", "z", "f", "e"), 4), "b", "o", "log(x)", "I(z^2)", "poly(x, 2)", "scale(z)",
                              "factor(k > 4)", "I(z > 0)", "0", "1"))
  a <- side(depth - 1)
  b <- side(sample(depth, 1) - 1)
  switch(pick(rep("infix", 7), "left", "right", "power", "intercept", "removal"),
    infix = paste(a, pick("+", "+", "+", "*", "*", ":", ":", "/", "%in%"), b),
    left = sprintf("(%s) %s %s", a, pick("*", ":", "/", "+"), b),
    right = sprintf("%s %s (%s)", b, pick("*", ":", "/", "+", "-"), a),
    power = sprintf("(%s + %s)^%s", a, b, pick("2", "3")),
    intercept = sprintf(pick("(%s - 1)", "(0 + %s)", "%s + 1", "-1 + %s", "%s - 0", "(%s + 0)"), a),
    removal = sprintf("(%s) * (%s) - (%s)", a, b, pick(a, b)))
}
attempt <- function(formulas, answer) {
  answers <- lapply(unique(formulas), function(text) {
    tryCatch(c(list(formula = text), suppressWarnings(suppressMessages(answer(as.formula(text))))),
             error = function(e) NULL)
  })
  Filter(Negate(is.null), answers)
}

linear <- attempt(c(
  paste("y ~", replicate(420, side(sample(3, 1, prob = c(1, 4, 3))))),
  sprintf("y ~ I(%s)", replicate(160, arithmetic(sample(2:3, 1)))),
  "y ~ (x + z - 1)^2", "y ~ (0 + x) + z", "y ~ x - (1 + 0)", "y ~ 0 + x - (x - 1) + z", "y ~ (1 + x):z", "y ~ 1 * x",
  "y ~ x + offset(z)", "y ~ x - offset(z)", "y ~ x + offset(z) + offset(z)", "y ~ (x + offset(z))^2", "y ~ x - z",
  "y ~ offset(z) + offset(-2 * x) + f", "y ~ x + y", "log(x) ~ z", "I(y - x) ~ x", "y ~ .", "y ~ f:x + f:e"
), function(formula) {
  frame <- model.frame(formula, d, na.action = na.fail)
  design <- model.matrix(formula, frame, contrasts.arg = if ("o" %in% names(frame)) list(o = "contr.treatment"))
  stopifnot(ncol(design) > 0, ncol(design) < 60, abs(design) < 1e6)
  # With an indicator for every level, a design spans all that its terms do. R's own coding sometimes spans less.
  factors <- Filter(function(column) is.factor(column) || is.logical(column), frame)
  indicators <- lapply(factors, function(column) contrasts(factor(column), FALSE))
  whole <- model.matrix(formula, frame, contrasts.arg = if (length(factors)) indicators)
  fits <- lapply(list(design, whole), lm.fit, y = model.response(frame), offset = model.offset(frame))
  kept <- whole[, !is.na(fits[[2]]$coefficients), drop = FALSE]
  stopifnot(kappa(scale(kept, center = FALSE), exact = TRUE) < 1000)  # Rounding is not what is tested.
  list(rank = fits[[1]]$rank, whole_rank = fits[[2]]$rank, has_intercept = attr(terms(frame), "intercept") == 1,
       fitted = head(fits[[2]]$fitted.values, 4),
       coefficients = if (fits[[1]]$rank == ncol(design)) I(sort(unname(fits[[1]]$coefficients))))
})

bars <- outer(c("1", "z", "0 + z", "z - 1", "(z - 1)", "1 + z", "x + z", "0 + x + z", "e", "0 + e", "0 + f"),
              c("| g", "|| g", "| g:e", "| g/e"), function(a, b) sprintf("(%s %s)", a, b))
mixed <- attempt(c(
  paste("y ~ x +", bars), paste("y ~", c(
    "(1 | g) - 1 + x", "0 + (1 | g) + f", "(1 | g) + (1 | h)", "(1 | g) + (0 + z | g)", "(1 | g/h)", "(1 | g:h)",
    "(1 | g/h/e)", "((1 | g))", "(x + (1 | g))", "(1 | k)", "(1 | factor(k))", "(1 | g) + (1 | g)", "(b || g)",
    "(poly(x, 2) || g)", "(x * z || g)", "(log(x) | g)", "diag(0 + f | g)", "diag(1 + z | g)", "(1 | g) + offset(z)",
    "x * (1 | g)", "(0 + z | g) + (0 + z | h)", "(1 | g) + (1 | h) - (1 | h)"))
), function(formula) {
  fit <- lmer(formula, d, control = lmerControl(optimizer = "bobyqa"))
  list(fixed = length(fixef(fit)), random = ncol(getME(fit, "Z")), variances = length(getME(fit, "theta")),
       fitted = head(unname(fitted(fit)), 4))
})

smooths <- c("s(x, bs='cr', k=5%s)", "s(x, bs='tp', k=6%s)", "s(x, z, k=8%s)", "te(x, z, k=3%s)", "ti(x, z, k=3%s)")
additive <- attempt(c(
  paste("y ~", sprintf(smooths, "")), paste("y ~ f +", sprintf(smooths, ", by=f")),
  paste("y ~", sprintf(smooths, ", by=k")), paste("y ~ o +", sprintf(smooths, ""), "+", sprintf(smooths, ", by=o")),
  paste("y ~ o +", sprintf(smooths, ", by=o")), paste("y ~ 0 + f +", sprintf(smooths, "")),
  "y ~ s(x, bs='cr', k=5, by=f)", "y ~ s(log(x), bs='cr', k=5) + offset(z)", "y ~ s(x, bs='cr', k=5) + s(g, bs='re')"
), function(formula) {
  fit <- gam(formula, data = d, method = "REML")
  curves <- Filter(function(smooth) !inherits(smooth, "random.effect"), fit$smooth)
  list(fixed = fit$nsdf, curves = length(curves), coefficients = length(coef(fit)), fitted = head(unname(fitted(fit)), 4))
})

lines <- function(answers) paste(sapply(answers, toJSON, auto_unbox = TRUE, digits = I(7), null = "null"), collapse = ",\n")
versions <- sprintf("R %s, lme4 %s, mgcv %s", getRversion(), packageVersion("lme4"), packageVersion("mgcv"))
cat(sprintf('{"source": "%s",\n"table": %s,\n"model.matrix": [\n%s],\n"lme4": [\n%s],\n"mgcv": [\n%s]}\n', versions,
            toJSON(table, dataframe = "columns"), lines(linear), lines(mixed), lines(additive)), file = "r_answers.json")
