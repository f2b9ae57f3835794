# Writes formulas.json: a small table, and R's fit of each formula to it. Run it in this folder.
library(splines)
set.seed(1)
n <- 150
d <- data.frame(
  age = round(runif(n, 18, 80), 1), power = round(rnorm(n), 2), years = round(runif(n, 1, 3), 2),
  region = sample(c("East", "North", "West"), n, TRUE), zone = sample(c(3, 10, 20), n, TRUE),
  urban = runif(n) < 0.5, miles = pmax(0, round(rnorm(n, 3, 6), 1))
)
d$claims <- rpois(n, d$years * exp(sin(d$age / 15) + d$power / 4))
new <- d[1:6, ]
new$age[1:2] <- c(15, 84)

# A quarter of the miles are 0, so the first knot would lie on the bound. We move it inwards.
inner <- quantile(d$miles, 1:3 / 4)
stopifnot(inner[1] == 0)
inner[1] <- inner[2] / 8

# Each of our formulas, and R's where it is spelt otherwise.
formulas <- list(
  "bs(age, df=5) + C(region) * power" = "bs(age, df=5) + region * power",
  "bs(age, knots=c(30, 50), degree=2, Boundary.knots=c(10, 90))" = NA,
  "bs(age, df=5, intercept=TRUE) - 1" = NA,
  "bs(miles, df=6)" = "bs(miles, knots=inner)",
  "ns(age, 4) + poly(power, 3)" = NA,
  "ns(age, df=1) + poly(power, 2, raw=TRUE)" = NA,
  "ns(age, knots=[30, 50]) * power" = "ns(age, knots=c(30, 50)) * power",
  "scale(age) + center(years) + I(power^2 + 1)" = "scale(age) + scale(years, scale=FALSE) + I(power^2 + 1)",
  "np.log(age) + {power * years}" = "log(age) + I(power * years)",
  "power:C(region)" = "power:region",
  "region * C(zone)" = "region * factor(zone)",
  "region / C(zone)" = "region / factor(zone)",
  "region:urban - 1" = NA,
  "0 + power + C(zone) + region" = "0 + power + factor(zone) + region",
  "(region + urban + power)^2" = NA,
  "C(region, Treatment('North')) * power" = "relevel(factor(region), 'North') * power",
  "C(zone, contr.treatment(base=20))" = "relevel(factor(zone), '20')",
  "C(region, levels=['West', 'North', 'East'])" = "factor(region, levels=c('West', 'North', 'East'))",
  "I((age > 40) & (region != 'West')):power" = NA,
  "power + offset(log(years))" = NA,
  ". - zone" = NA
)
fits <- Map(function(ours, theirs) {
  control <- list(epsilon = 1e-14, maxit = 99)
  formula <- as.formula(paste("claims ~", if (is.na(theirs)) ours else theirs))
  fit <- suppressWarnings(glm(formula, poisson, d, control = control))
  fit <- suppressWarnings(glm(formula, poisson, d, start = coef(fit), control = control))
  list(
    coefficients = unname(coef(fit)), errors = unname(sqrt(diag(vcov(fit)))),
    predicted = unname(suppressWarnings(predict(fit, new, type = "response")))
  )
}, names(formulas), formulas)
jsonlite::write_json(list(table = as.list(d), new = as.list(new), fits = fits), "formulas.json", digits = I(15))
