# Times one R peer on one table. families.py calls it with a JSON file that describes the job.
job <- jsonlite::read_json(commandArgs(TRUE)[1], simplifyVector = TRUE)
table <- read.csv(job$table)
table$g <- factor(table$g)
suppressWarnings(suppressMessages(library(if (job$peer == "glmmTMB") "glmmTMB" else "mgcv", character.only = TRUE)))
formula <- eval(str2lang(job$formula))
family <- eval(str2lang(job$family))

spent <- system.time(model <- switch(job$peer,
  gam = gam(formula, family, table, method = "REML"),
  bam = bam(formula, family, table, discrete = TRUE),
  glmmTMB = glmmTMB(formula, table, family, ziformula = ~1)
))
writeBin(as.numeric(if (job$peer == "glmmTMB") predict(model, type = "link") else model$linear.predictors), job$eta)
cat(spent[["elapsed"]], spent[["user.self"]] + spent[["sys.self"]])
