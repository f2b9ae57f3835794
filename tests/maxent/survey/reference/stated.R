# Writes stated.json with R's survey package. Run it in this folder: Rscript stated.R nhanes2.csv
# people.csv is made up. nhanes2.csv is the file that examples/health.py reads.
suppressMessages({library(survey); library(jsonlite); library(splines); library(sandwich); library(lmtest)})
p <- read.csv("people.csv", stringsAsFactors = TRUE)
out <- list(version = as.character(packageVersion("survey")))
keep <- function(name, ...) out[[name]] <<- lapply(list(...), function(v) I(unname(c(unlist(v)))))
exact <- glm.control(epsilon = 1e-14, maxit = 100)
figures <- function(name, e) keep(name, estimate = coef(e), error = SE(e))
published <- function(name, e, d) {
  ends <- confint(e, df = degf(d))
  keep(name, estimate = coef(e), error = SE(e), lower = ends[, 1], upper = ends[, 2],
       effect = deff(e), freedom = degf(d))
}
independence <- function(name, formula, d) {
  t <- svychisq(formula, d)
  keep(name, statistic = t$statistic, freedom = t$parameter, p = t$p.value)
}
regression <- function(name, m) {
  ends <- confint(m)
  keep(name, estimate = coef(m), error = SE(m), lower = ends[, 1], upper = ends[, 2],
       p = coef(summary(m))[, 4])
}
term <- function(name, m, terms) {
  t <- regTermTest(m, terms)
  keep(name, statistic = t$Ftest, freedom = c(t$df, t$ddf), p = t$p)
}
nested <- function(name, small, large) {
  t <- anova(large, small)
  keep(name, statistic = t$chisq / sum(t$lambda),
       freedom = c(sum(t$lambda)^2 / sum(t$lambda^2), t$ddf),
       p = survey:::pFsum(t$chisq, rep(1, t$df), t$lambda, t$ddf, FALSE, "satterthwaite"))
}
rake <- function(d, ...) {
  calibrate(d, ~sex + region + age, c(6000, 2900, 2100, 1800, 6000 * 47), calfun = "raking",
            epsilon = 1e-13, maxit = 200, ...)
}
design <- function(...) svydesign(~district, strata = ~stratum, data = p, nest = TRUE, ...)
columns <- p$weight * (1 + 0.5 * sign(sin(outer(p$household, 1:12))))
fay <- svrepdesign(data = p, weights = ~weight, repweights = columns, type = "Fay", rho = 0.5)
designs <- list(
  finite = design(weights = ~weight, fpc = ~districts),
  replaced = design(weights = ~weight),
  raked = rake(design(weights = ~weight, fpc = ~districts)),
  fay = fay
)
for (kind in names(designs)) {
  d <- designs[[kind]]
  name <- function(what) paste(kind, what)
  effect <- if (kind %in% c("finite", "raked")) TRUE else "replace"
  published(name("mean"), svymean(~pay, d, deff = effect), d)
  published(name("total"), svytotal(~pay, d, deff = effect), d)
  published(name("shares"), svymean(~party, d, deff = effect), d)
  if (kind != "raked") {
    old <- subset(d, age > 70)
    published(name("domain"), svymean(~pay, old, deff = effect), old)
  }
  independence(name("independence"), ~party + tenure, d)
  independence(name("independence in a domain"), ~party + sex, subset(d, age > 30))
  m <- svyglm(voted ~ bs(age, df = 4) + region, d, family = quasibinomial, control = exact)
  regression(name("spline"), m)
  term(name("term"), m, ~region)
  term(name("terms"), m, ~region + bs(age, df = 4))
  if (kind != "fay") nested(name("nested"), update(m, . ~ age + region), m)
  regression(name("probit"), svyglm(voted ~ age * sex, d, family = quasibinomial("probit"), control = exact))
  regression(name("rate"), svyglm(visits ~ age + offset(log(hours)), d, family = quasipoisson, control = exact))
  regression(name("gamma"), svyglm(pay ~ hours + sex, d, family = Gamma("log"), control = exact))
}
ends <- confint(svyquantile(~pay, designs$finite, 0.5))
keep("median", lower = ends[1], upper = ends[2])
figures("raked fay", svymean(~pay, rake(fay, compress = FALSE)))
figures("from fpc", svytotal(~pay, design(fpc = ~districts)))
for (kind in c("finite", "raked")) {
  d <- trimWeights(designs[[kind]], upper = 35, strict = FALSE)
  for (i in 1:200) d <- trimWeights(d, upper = 35, strict = FALSE)
  figures(paste(kind, "trimmed"), svymean(~pay + hours, d))
}

plain <- function(name, t) keep(name, statistic = t[[1]], p = t[[2]])
large <- glm(visits ~ ns(age, 3) + region, poisson, p, control = exact)
plain("poisson nested", anova(update(large, . ~ age), large, test = "Chisq")[2, c(4, 5)])
plain("poisson term", waldtest(large, "region", test = "Chisq")[2, 3:4])
clustered <- function(m) vcovCL(m, cluster = ~household, type = "HC1")
plain("clustered term", waldtest(large, "region", test = "F", vcov = clustered)[2, 3:4])
large <- glm(pay ~ hours * party, Gamma("log"), p, control = exact)
plain("gamma nested", anova(update(large, . ~ hours), large, test = "F")[2, c(5, 6)])
plain("gamma term", waldtest(large, "hours:party", test = "F")[2, 3:4])

h <- read.csv(commandArgs(TRUE)[1])
h$region <- factor(h$region, 1:4, c("Northeast", "Midwest", "South", "West"))
h$race <- factor(h$race, 1:3, c("White", "Black", "Other"))
d <- svydesign(~psuid, strata = ~stratid, weights = ~finalwgt, data = h, nest = TRUE)
shares <- lapply(sort(levels(h$race)), function(level) {
  own <- subset(d, race == level)
  e <- svymean(~highbp, own, deff = "replace")
  c(coef(e), SE(e), confint(e, df = degf(own)), nrow(own), degf(own), deff(e))
})
keep("health shares", table = shares)
independence("health independence", ~race + highbp, d)
m <- svyglm(highbp ~ bs(zinc, df = 4) + race + diabetes, subset(d, !is.na(zinc) & !is.na(diabetes)),
            family = quasibinomial, control = exact)
regression("health spline", m)
term("health term", m, ~bs(zinc, df = 4))

write_json(out, "stated.json", digits = 12, auto_unbox = TRUE)
