# Writes figures.json with R's survey package. Run it in this folder: Rscript figures.R [schools]
# people.csv is made up. `schools` is a folder with the California schools' CSV files.
suppressMessages({library(survey); library(jsonlite)})
p <- read.csv("people.csv", stringsAsFactors = TRUE)
out <- list(version = as.character(packageVersion("survey")))
keep <- function(name, e) {
  out[[name]] <<- list(estimate = I(unname(c(coef(e)))), error = I(unname(c(unlist(SE(e))))))
}
totals <- c(6000, 2900, 2100, 1800, 6000 * 47)
exact <- glm.control(epsilon = 1e-14, maxit = 100)
fit <- function(d, calfun = "raking", ...) {
  calibrate(d, ~sex + region + age, totals, calfun = calfun, epsilon = 1e-13, maxit = 200, ...)
}
design <- function(ids = ~district, strata = ~stratum, ...) {
  svydesign(ids, strata = strata, weights = ~weight, data = p, nest = TRUE, ...)
}
estimates <- function(prefix, d) {
  name <- function(what) paste(prefix, what)
  keep(name("means"), svymean(~pay + hours, d))
  keep(name("total"), svytotal(~pay, d))
  keep(name("proportions"), svymean(~party, d))
  keep(name("counts"), svytotal(~party, d))
  keep(name("ratio"), svyratio(~pay, ~hours, d))
  keep(name("quantiles"), svyquantile(~pay, d, c(0.25, 0.5)))
  keep(name("omitted"), svymean(~savings, d, na.rm = TRUE))
  keep(name("where"), svymean(~pay, subset(d, age > 40)))
  by <- svyby(~pay, ~sex, d, svymean, covmat = TRUE)
  keep(name("by"), by)
  keep(name("difference"), svycontrast(by, c(1, -1)))
  keep(name("log ratio"), svycontrast(by, quote(log(f / m))))
  keep(name("logistic"), svyglm(voted ~ age + region, d, family = quasibinomial, control = exact))
  keep(name("poisson"), svyglm(visits ~ age + sex, d, family = quasipoisson, control = exact))
  keep(name("normal"), svyglm(savings ~ hours + party, d))
}

base <- design(fpc = ~districts)
estimates("raked", fit(base))
estimates("plain", base)
estimates("linear", fit(base, "linear"))
estimates("truncated", fit(base, "linear", bounds = c(0.7, 1.6)))
estimates("logit", fit(base, "logit", bounds = c(0.5, 2)))
estimates("two stages", fit(design(~district + household, fpc = ~districts + households)))
estimates("household", fit(design(~district + household), aggregate.stage = 2))
jackknife <- as.svrepdesign(base, "JKn", compress = FALSE)
estimates("jackknife", fit(jackknife, compress = FALSE))
estimates("plain jackknife", jackknife)
estimates("logit jackknife", fit(jackknife, "logit", bounds = c(0.2, 3), compress = FALSE))

columns <- p$weight * (1 + 0.5 * sign(sin(outer(p$household, 1:12))))
given <- function(...) svrepdesign(data = p, weights = ~weight, repweights = columns, ...)
estimates("fay", fit(given(type = "Fay", rho = 0.5), compress = FALSE))
estimates("successive", given(type = "successive-difference", mse = TRUE))

p$half <- p$households / 2 + 3
keep("staged strata", svytotal(~pay, design(~district + household, ~stratum + block, fpc = ~districts + half)))

p$layer <- ifelse(p$stratum == "a" & p$district == 1, "alone", as.character(p$stratum))
for (choice in c("certainty", "adjust", "average")) {
  options(survey.lonely.psu = choice)
  keep(paste("lonely", choice), svytotal(~pay, design(strata = ~layer)))
}
p$zone <- ifelse(p$stratum == "a", "near", ifelse(p$age > 40, "old", "young"))
for (choice in c("certainty", "adjust", "average")) {
  options(survey.lonely.psu = choice)
  name <- function(what) paste("lonely", choice, what)
  d <- design(strata = ~layer)
  keep(name("totals"), svyby(~pay, ~zone, d, svytotal))
  keep(name("means"), svyby(~pay, ~zone, d, svymean))
  keep(name("counts"), svytotal(~party, subset(d, zone == "near")))
  keep(name("normal"), svyglm(pay ~ hours, subset(d, zone == "near")))
  keep(name("raked"), svyby(~pay, ~zone, fit(d), svytotal))
  staged <- design(~district + household, ~layer, fpc = ~districts + households)
  keep(name("stages"), svyby(~pay, ~zone, staged, svytotal))
}
options(survey.lonely.psu = "fail")

unweighted <- function(...) svydesign(..., strata = ~stratum, data = p, nest = TRUE)
estimates("no prior", unweighted(~district, fpc = ~districts))
estimates("no prior, raked", fit(unweighted(~district, fpc = ~districts)))
estimates("no prior, two stages", unweighted(~district + household, fpc = ~districts + households))
estimates("no prior, jackknife",
          fit(as.svrepdesign(unweighted(~district, fpc = ~districts), "JKn", compress = FALSE), compress = FALSE))

waves <- calibrate(base, ~0 + wave + wave:I(1 * (sex == "m")), c(3000, 2800, 1400, 1500),
                   calfun = "raking", epsilon = 1e-13)
keep("waves", svyby(~pay, ~wave, waves, svymean))
keep("waves total", svytotal(~pay, waves))

size <- ave(p$weight, p$household, FUN = length)
both <- update(design(~district + household), own = (tenure == "own") / size, rent = (tenure == "rent") / size)
both <- calibrate(both, ~sex + own + rent, c(6000, 2900, 1300, 1100), calfun = "raking",
                  aggregate.stage = 2, epsilon = 1e-13)
keep("households and persons", svymean(~pay, both))

folder <- commandArgs(trailingOnly = TRUE)[1]
read <- function(name) read.csv(file.path(folder, name), stringsAsFactors = TRUE)
all <- read("apipop.csv")
d <- svydesign(~dnum, weights = ~pw, fpc = ~fpc, data = read("apiclus1.csv"))
targets <- colSums(model.matrix(~stype + api99, all))
rake <- function(d, ...) calibrate(d, ~stype + api99, targets, calfun = "raking", epsilon = 1e-13, ...)
schools <- rake(d)
by <- svyby(~api00, ~stype, schools, svymean, covmat = TRUE)
keep("schools mean", svymean(~api00, schools))
keep("schools total", svytotal(~enroll, schools))
keep("schools median", svyquantile(~api00, schools, 0.5))
keep("schools ratio", svyratio(~api00, ~api99, schools))
keep("schools proportions", svymean(~awards, schools))
keep("schools by", by)
keep("schools difference", svycontrast(by, c(1, -1, 0)))
keep("schools regression", svyglm(api00 ~ ell + meals, schools))
keep("schools jackknife", svymean(~api00, rake(as.svrepdesign(d, compress = FALSE), compress = FALSE)))

lines <- sprintf(" %s: %s", sapply(names(out), toJSON, auto_unbox = TRUE),
                 sapply(out, toJSON, digits = I(12), auto_unbox = TRUE))
writeLines(c("{", paste(lines, collapse = ",\n"), "}"), "figures.json")
