# Fits one mixed model for mixed.py: Rscript mixed.R TOOL FORMULA FAMILY DATA.csv
arguments <- commandArgs(trailingOnly = TRUE)
suppressMessages({library(glmmTMB); library(lme4)})
if (arguments[1] == "export") {
  write.csv(data.matrix(InstEval[c("y", "service", "s", "d")]), arguments[2], row.names = FALSE)
  quit()
}
rows <- read.csv(arguments[4])
formula <- as.formula(arguments[2])
seconds <- system.time({
  fit <- if (arguments[1] == "lmer") lmer(formula, rows, REML = FALSE) else
    glmmTMB(formula, rows, family = get(arguments[3])())
  covariance <- vcov(fit)
})[["elapsed"]]
errors <- sqrt(diag(as.matrix(if (arguments[1] == "lmer") covariance else covariance$cond)))
cat(sprintf("%.10f", c(seconds, logLik(fit), errors)))
