# Values from R's kernlab, e1071, sda and fdrtool on simulated data, for test_against_r.py.
# usage: Rscript make_r_reference.R > r_reference.json
suppressMessages({library(kernlab); library(e1071); library(sda); library(fdrtool)})
set.seed(1)
simulate <- function(labels, columns, shifted) {
  x <- matrix(rnorm(length(labels) * columns), ncol = columns) + rnorm(length(labels)) * 0.6
  x[, 1:shifted] <- x[, 1:shifted] + 1.2 * labels
  round(sweep(x, 2, runif(columns, 0.5, 2), "*"), 2)
}
three <- rep(0:2, c(16, 14, 10)); two <- as.integer(three > 0)
x <- simulate(three, 4, 2); new <- x[seq(1, 40, 5), ] + 0.3
y <- round(50 + 5 * x[, 1] - 3 * x[, 2] + rnorm(40, sd = 3), 2)

kernels <- list(
  linear = vanilladot(), polynomial = polydot(degree = 2, scale = 0.3, offset = 1.5), rbf = rbfdot(0.3),
  sigmoid = tanhdot(scale = 0.03, offset = 0.1), laplace = laplacedot(0.3),
  bessel = besseldot(sigma = 0.7, order = 2, degree = 2), anova = anovadot(sigma = 0.3, degree = 2), spline = splinedot())
pairwise <- function(k, a, b) outer(1:nrow(a), 1:nrow(b), Vectorize(function(i, j) as.numeric(k(a[i, ], b[j, ]))))
z <- scale(x); znew <- scale(new, attr(z, "scaled:center"), attr(z, "scaled:scale"))
by_kernlab <- function(k) {
  if (is(k, "anovakernel") || is(k, "splinekernel")) {  # by their formulas: ksvm's compiled ANOVA departs from anovadot
    fit <- ksvm(as.kernelMatrix(pairwise(k, z, z)), factor(two), C = 2, tol = 1e-7, shrinking = FALSE)
    znew <- as.kernelMatrix(pairwise(k, znew, z[SVindex(fit), ]))
  } else fit <- ksvm(z, factor(two), kernel = k, C = 2, scaled = FALSE, tol = 1e-7)
  list(decision = predict(fit, znew, type = "decision")[, 1], objective = -obj(fit))
}
by_e1071 <- function(target, ...) {
  fit <- svm(x, target, tolerance = 1e-7, ...)
  predicted <- predict(fit, new, decision.values = TRUE)
  list(output = if (is.numeric(target)) as.numeric(predicted) else unname(attr(predicted, "decision.values")),
       support = sort(fit$index) - 1)
}

groups <- rep(0:2, c(9, 5, 4)); wide <- simulate(groups, 40, 6)
cat_of <- function(x, labels) t(matrix(catscore(x, factor(labels), verbose = FALSE), ncol(x)))
scores <- round(c(rnorm(540, sd = 1.4), rnorm(60, mean = 5)), 3)
cat(jsonlite::toJSON(digits = I(8), auto_unbox = TRUE, list(
  versions = sapply(c("kernlab", "e1071", "sda", "fdrtool"), function(name) format(packageVersion(name)), simplify = FALSE),
  x = x, new = new, three = three, y = y, wide = wide, groups = groups, scores = scores,
  kernels = lapply(kernels, pairwise, x[1:5, ], new[1:4, ]),
  kernlab = lapply(kernels, by_kernlab),
  e1071 = list(
    weighted = by_e1071(factor(two), kernel = "radial", gamma = 0.3, cost = 2, class.weights = c("0" = 3, "1" = 1)),
    `nu-svc` = by_e1071(factor(two), type = "nu-classification", kernel = "radial", gamma = 0.3, nu = 0.4),
    pairs = by_e1071(factor(three), kernel = "linear", cost = 0.5),
    `epsilon-svr` = by_e1071(y, kernel = "radial", gamma = 0.3, cost = 2, epsilon = 0.2),
    `nu-svr` = by_e1071(y, type = "nu-regression", kernel = "linear", cost = 2, nu = 0.4),
    `one-class` = by_e1071(NULL, type = "one-classification", kernel = "radial", gamma = 0.3, nu = 0.3)),
  cat = list(wide = cat_of(wide, groups), two = cat_of(wide, groups > 0), tall = cat_of(x, three)),
  local_fdr = round(fdrtool(scores, cutoff.method = "pct0", plot = FALSE, verbose = FALSE)$lfdr, 3))), "\n", sep = "")
