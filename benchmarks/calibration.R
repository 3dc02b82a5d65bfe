# Fits one R peer to each simulated study of a design. calibration_peers.py gives it two JSON files: the job, and
# where to write each study's limits and p-values.
paths <- commandArgs(TRUE)
job <- jsonlite::read_json(paths[1], simplifyVector = TRUE, simplifyDataFrame = FALSE)
suppressMessages(library(if (job$peer == "glmer") "lme4" else job$peer, character.only = TRUE))
options <- job$options
formula <- as.formula(if (is.null(options$trials)) job$formula else sub("^y", "cbind(y, trials - y)", job$formula))
family <- switch(sub("zero-inflated-", "", options$family),
  gaussian = gaussian(), binomial = binomial(options$link), poisson = poisson(), gamma = Gamma("log"),
  nbinomial = glmmTMB::nbinom2(), beta = glmmTMB::beta_family()
)
is_gaussian <- options$family == "gaussian"
one_sided <- function(text, otherwise) if (is.null(text)) otherwise else reformulate(text)
limits <- function(estimate, error, df = Inf) list(estimate - qt(0.975, df) * error, estimate + qt(0.975, df) * error)

# Each peer is at its most accurate: REML, Satterthwaite's df, and quadrature where the model allows it.
fit <- function(table) switch(job$peer,
  lmerTest = lmer(formula, table),
  glmer = glmer(formula, table, family, nAGQ = if (grepl("arm \\+ \\(1\\|g\\)$", job$formula)) 15 else 1),
  glmmTMB = glmmTMB(formula, table, family, one_sided(options$zero_formula, ~0), one_sided(options$noise_formula, ~1),
                    REML = is_gaussian),
  mgcv = gam(formula, family, table, method = "REML")
)

# Returns a matrix of estimates, standard errors and degrees of freedom, with nestla's names for the rows.
coefficients_of <- function(model) {
  found <- summary(model)
  if (job$peer == "lmerTest") return(found$coefficients[, 1:3])
  if (job$peer == "glmer") return(cbind(found$coefficients[, 1:2], Inf))
  if (job$peer == "mgcv") return(cbind(found$p.table[, 1:2], if (model$scale.estimated) found$residual.df else Inf))
  parts <- Map(function(part, prefix) {
    if (!is.null(part)) `rownames<-`(part[, 1:2, drop = FALSE], paste0(prefix, rownames(part)))
  }, found$coefficients[c("cond", "zi", "disp")], c("", "zero:", "scale:"))
  cbind(do.call(rbind, parts), Inf)
}

# Returns NULL for an output that the peer does not offer.
answer <- function(output, model, coefficients, withheld) {
  name <- sub("^Intercept$", "(Intercept)", sub("^test of ", "", output))
  if (output == "contrast" && is_gaussian) name <- if (job$contrasts_arm) "arm" else "w"
  if (name %in% rownames(coefficients)) {
    own <- unname(coefficients[name, ])
    return(if (startsWith(output, "test")) 2 * pt(-abs(own[1] / own[2]), own[3]) else limits(own[1], own[2], own[3]))
  }
  if (output == "sd(1|g)") return(unname(confint(model, ".sig01", quiet = TRUE)[1, ]))
  if (output == "test of s(u)") return(summary(model)$s.table["s(u)", "p-value"])
  if (output == "band") {
    found <- predict(model, type = "iterms", se.fit = TRUE, unconditional = TRUE)
    return(limits(unname(found$fit[, "s(x)"]), unname(found$se.fit[, "s(x)"])))
  }
  # The mixed peers give no limits that allow for the effect of a new group, or for extra zeros.
  is_offered <- job$peer == "mgcv" || (withheld$g %in% model.frame(model)$g && is.null(options$zero_formula))
  if (output == "mean" && is_offered) {
    found <- if (job$peer == "mgcv") {
      predict(model, withheld, se.fit = TRUE, unconditional = TRUE)
    } else {
      predict(model, withheld, se.fit = TRUE)
    }
    lapply(limits(as.numeric(found$fit), as.numeric(found$se.fit)), family$linkinv)
  }
}

quietly <- function(value) tryCatch(suppressMessages(suppressWarnings(value)), error = function(error) NULL)
answers <- lapply(job$studies, function(study) {
  model <- quietly(fit(as.data.frame(study$table)))
  coefficients <- quietly(coefficients_of(model))
  found <- sapply(job$outputs, function(output) {
    quietly(answer(output, model, coefficients, as.data.frame(study$withheld)))
  }, simplify = FALSE)
  Filter(Negate(is.null), found)
})
jsonlite::write_json(answers, paths[2], auto_unbox = TRUE, digits = NA, na = "null")
