# Writes effects.json with R's survey and emmeans. Run it in this folder: Rscript effects.R
suppressMessages({library(survey); library(emmeans); library(jsonlite)})
p <- read.csv("../../../maxent/survey/reference/people.csv", stringsAsFactors = TRUE)
exact <- glm.control(epsilon = 1e-14, maxit = 100)
out <- list()

# svycontrast differentiates each average, written out over all rows as a formula in b1, b2, ...
design <- svydesign(~district, strata = ~stratum, weights = ~weight, data = p, nest = TRUE)
fit <- svyglm(voted ~ age + region + sex, design, family = quasibinomial, control = exact)
b <- structure(coef(fit), names = paste0("b", 1:length(coef(fit))), var = unname(vcov(fit)),
               class = "svystat", statistic = "coefficient")
average <- function(each, ..., rows = TRUE) {
  q <- p
  for (name in names(list(...))) q[[name]][] <- list(...)[[name]]
  x <- model.matrix(~age + region + sex, q)[rows, ]
  eta <- apply(x, 1, function(row) paste0(row, " * ", names(b), collapse = " + "))
  shares <- sprintf("%.17g", p$weight[rows] / sum(p$weight[rows]))
  paste0("(", paste0(shares, " * ", sprintf(each, eta), collapse = " + "), ")")
}
chance <- "1 / (1 + exp(-(%s)))"
keep <- function(name, texts) {
  found <- svycontrast(b, lapply(texts, str2lang))
  out[[name]] <<- list(estimate = I(unname(coef(found))), error = I(unname(c(SE(found)))))
}
regions <- sapply(levels(p$region), function(level) average(chance, region = level))
keep("survey effects", c(
  average("b2 / (2 + 2 * cosh(%s))"), paste(regions[-1], "-", regions[1]),
  paste(average(chance, sex = "m"), "-", average(chance, sex = "f"))
))
keep("survey means", regions)
keep("survey ratio", paste(regions[2], "/", regions[1]))
keep("survey by", sapply(levels(p$sex), function(s) average(chance, age = 30, rows = p$sex == s)))

# With every variable given a value, an average is the mean at one point.
fit <- glm(voted ~ splines::bs(age, df = 5) + sex * log(hours), binomial, p, control = exact)
grid <- list(hours = 35, sex = c("f", "m"), age = c(30, 60))
found <- summary(emmeans(fit, ~sex + age, at = grid, type = "response"))
out$spline <- list(estimate = found$prob, error = found$SE, lower = found$asymp.LCL,
                   upper = found$asymp.UCL)
write_json(out, "effects.json", digits = I(15), pretty = TRUE)
