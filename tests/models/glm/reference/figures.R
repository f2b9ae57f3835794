# Writes figures.json with R's glm, sandwich and survey. Run it in this folder: Rscript figures.R
# claims.csv is made up.
suppressMessages({library(sandwich); library(survey)})
d <- read.csv("claims.csv")
exact <- glm.control(epsilon = 1e-15, maxit = 100)
cases <- list(normal = list("size", gaussian(), gaussian()), gamma = list("size", Gamma(), Gamma()),
              poisson = list("count", poisson(), quasipoisson()),
              bernoulli = list("event", binomial(), quasibinomial()))
errors <- function(v) unname(sqrt(diag(v)))
out <- lapply(cases, function(case) {
  formula <- reformulate(c("x", "band"), case[[1]])
  fit <- glm(formula, case[[2]], d, weights = w, control = exact)
  fit <- glm(formula, case[[2]], d, weights = w, control = exact, start = coef(fit))
  drawn <- function(ids) {
    do.call(svyglm, list(formula, svydesign(ids, weights = ~w, data = d), family = case[[3]],
                         control = exact, start = coef(fit)))
  }
  list(estimate = unname(coef(fit)), error = errors(vcov(fit)), p = unname(coef(summary(fit))[, 4]),
       dispersion = summary(fit)$dispersion, deviance = deviance(fit), freedom = df.residual(fit),
       aic = AIC(fit), pearson = unname(residuals(fit, "pearson"))[1:4],
       residuals = unname(residuals(fit, "deviance"))[1:4],
       robust = errors(vcovHC(fit, "HC0")), clustered = errors(vcovCL(fit, d$town, type = "HC1")),
       survey = errors(vcov(drawn(~1))), survey_clustered = errors(vcov(drawn(~town))),
       survey_deviance = deviance(drawn(~1)), survey_freedom = df.residual(drawn(~1)))
})
numbers <- function(v) sprintf(if (length(v) > 1) "[%s]" else "%s", toString(sprintf("%.12g", v)))
fields <- function(case) toString(sprintf('"%s": %s', names(case), sapply(case, numbers)))
lines <- sprintf(' "%s": {%s}', names(out), sapply(out, fields))
writeLines(c("{", paste(lines, collapse = ",\n"), "}"), "figures.json")
