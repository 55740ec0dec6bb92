# Checks of values passed from R. test_docs.py runs this after the blocks of docs/r.md.

catch_message <- function(call) tryCatch(call, jitaikit.errors.InputError = conditionMessage)
estimate_effects <- function(log, settings = study) {
  jitaikit$effects(log, settings, moderators = "home", scale = "difference")$effects$estimate
}

# Tables come back as plain data frames.
for (table in list(result$effects, result$subgroups, audit$trial, audit$participants, adaptive$log)) {
  stopifnot(is.data.frame(table), vapply(table, is.atomic, TRUE))
}
stopifnot(identical(rownames(result$covariance), c("intercept", "home")))

# A data frame is read as its CSV is, with or without reticulate's nullable types.
write.csv(trial, "trial.csv", row.names = FALSE)
expected <- estimate_effects("trial.csv")
stopifnot(all.equal(estimate_effects(trial), expected))
options(reticulate.pandas_use_nullable_dtypes = FALSE)
stopifnot(grepl("nullable_dtypes", catch_message(estimate_effects(trial))))
stopifnot(all.equal(estimate_effects(transform(trial, home = as.integer(home))), expected))
options(reticulate.pandas_use_nullable_dtypes = TRUE)

# In UTC, both of these times would fall in the second slot.
clock <- paste(trial$date, c("09:00", "21:00")[trial$slot])
trial$time <- as.POSIXct(clock, tz = "America/Detroit")
timed <- modifyList(study, list(columns = list(
  date = NULL, slot = NULL, timestamp = "time", slot_starts = c("06:00", "12:00")
)))
stopifnot(grepl("timezone", catch_message(estimate_effects(trial, timed))))
timed$columns$timezone <- "America/Detroit"
stopifnot(all.equal(estimate_effects(trial, timed), expected))

# Doubles are counts, and workers that R starts give the same result. A failed one would warn.
py_run_string("
import warnings, psutil, jitaikit.parallel.pool
warnings.filterwarnings('error', 'A worker failed')
jitaikit.parallel.pool.WORKER_START_DELAY_SECONDS = 0
")
compute_rates <- function(...) {
  jitaikit$calibrate(adaptive$log, adaptive$study, effects = 0.1, trials = 4, resamples = 19, ...)$rates$rate
}
execution <- jitaikit$Execution(jobs = 2L)
stopifnot(identical(compute_rates(execution = execution), compute_rates(jobs = 1)))
stopifnot(py_eval("len(psutil.Process().children())") > 0)
stopifnot(inherits(jitaikit$state("heartsteps")$figure(2), "matplotlib.figure.Figure"))
cat("All checks passed\n")
