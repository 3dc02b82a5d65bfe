# Times one R peer on one table. run.py calls it with a JSON file that describes the job.
job <- jsonlite::read_json(commandArgs(TRUE)[1], simplifyVector = TRUE)
table <- read.csv(job$table, stringsAsFactors = TRUE)
for (group in job$groups) table[[group]] <- factor(table[[group]])
suppressMessages(library(if (job$peer == "lme4") "lme4" else "mgcv", character.only = TRUE))
formula <- eval(str2lang(job$r_formula))
family <- if (is.list(formula)) gaulss() else get(job$family)()

# Each peer at its fastest. bam is tried on one thread and on all.
fits <- switch(job$peer,
  bam = lapply(unique(c(1, job$threads)), function(threads) {
    function() bam(formula, family, table, discrete = TRUE, nthreads = threads)
  }),
  gam = list(function() gam(formula, family, table, method = "REML")),
  lme4 = list(if (job$family == "gaussian") {
    function() lmer(formula, table, control = lmerControl(calc.derivs = FALSE))
  } else {
    function() glmer(formula, table, family, nAGQ = job$nodes, control = glmerControl("nloptwrap", calc.derivs = FALSE))
  })
)

resident <- function(field) {
  line <- grep(field, readLines("/proc/self/status"), value = TRUE)
  as.numeric(gsub("\\D", "", line)) / 1024
}
invisible(gc())
cat("5", file = "/proc/self/clear_refs")
before <- resident("VmRSS")
seconds <- Inf
megabytes <- NULL
for (fit in rep(fits, job$repeats)) {
  began <- Sys.time()
  model <- fit()
  seconds <- min(seconds, as.numeric(Sys.time() - began, units = "secs"))
  if (is.null(megabytes)) megabytes <- resident("VmHWM") - before
}
eta <- if (job$peer == "lme4") predict(model) else as.matrix(model$linear.predictors)[, 1]
writeBin(as.numeric(eta), job$eta)
if (job$peer == "lme4") writeBin(as.numeric(fixef(model)), job$fixed)
cat(jsonlite::toJSON(list(seconds = seconds, megabytes = megabytes), auto_unbox = TRUE, digits = 8))
