"""The thresholds that steer the search and decide a verdict, each with its unit and reason.

Most are in standard errors (SE), in nats of log density, or in e-folds of a log or logit scale, so
none depends on the user's units. A decrement is the squared distance to the maximum in SE, which
is twice the gain that is left. Limits on size stay beside the code that they protect.
"""

# --- Newton's method ------------------------------------------------------------------------------

CONVERGED = 1e-12  # decrement: a millionth of an SE, after which one more step is free
CONVERGED_IF_COSTLY = 1e-8  # decrement at which a Hessian is near enough to serve as the last
QUADRATIC_RATE = 1e-7  # ratio of two decrements which shows that convergence has turned quadratic
STALLED = 1e-7  # decrement at which an ascent that can find no step counts as converged
LAST_DIGITS = 4e-16  # relative: two units in the last place of a double
USELESS_ROUNDING = 1.0  # nats of rounding error, at which values no longer order points
CLEAR_OF_ROUNDING = 100  # times the rounding error, for a gain to guide the trust region
LOST_IN_VALUES = 1e-8  # nats; a smaller gain is measured by gradients, which keep more digits
FARTHEST = 300.0  # e-folds, where squares start to overflow

ACCEPTED, POOR, GOOD, EXACT_GAIN = 0.05, 0.25, 0.7, 0.98  # gain as a share of the model's promise
EXPONENTIAL_TAIL = 1.2  # the same share; Newton's step on -exp(-x) gains 1.26 times its promise
SADDLE = 1e-7  # upward curvature, on a unit diagonal, that is worth a step
STRAIGHT_SLOPE = 1e-5  # scaled slope that is real although the curvature along it is rounding
ILL_CONDITIONED = 1e5  # times the Hessian's precision: the reciprocal condition number in doubt
NO_PIVOT, WEAK_PIVOT = 1e-13, 1e-11  # share of its curvature that a sparse coordinate has alone

# --- The certificate of a regular maximum ---------------------------------------------------------

PROBES = (2e-3, 2e-5)  # SE: the first rides out rounding, the second admits a near limit
LONGEST_PROBE = 0.3  # SE; any farther, and a regular likelihood is not quadratic either
PROBE_MISS = 0.2  # share of the predicted gradient; a limit or a ridge misses by about all of it
SIDED_PROBE_MISS = 0.25  # the same, when both sides are probed
UNSTEADY_HESSIAN = 2e-4  # relative change when the point moves in its last digits

# --- Kinks, jumps and inequalities ----------------------------------------------------------------

KINK = 1e-3  # relative difference between the slopes of two branches where they meet
JUMP = 0.01  # nats between two branches of equal slope; less is the error of an approximation
LIMITING_CONSTANT = 1e8  # a comparison with so large a number only switches to a limiting formula
PIECEWISE_CONVERGED = 1e-9  # nats that the quadratic program still promises
ON_THE_KINK = 1e-7  # nats that it costs to move onto a kink which counts as reached
TOUCHING = 1e-4  # SE from a kink or an inequality, for the maximum to rest on it
NEAR_A_KINK = 4.0  # SE; a kink farther than this from every row changes no interval
SETTLING_LOSS = 1e-7  # nats that may be lost in moving exactly onto the active constraints
CUSP_STEP = 1e-6  # SE to each side, where the slopes beside a hidden kink are taken
NO_INFORMATION = 1e-11  # eigenvalue of a kinked likelihood's information, on a unit diagonal
WIDEST_PLATEAU = 3.0  # SE over which a kinked likelihood that is identified must fall
OFF_THE_PLATEAU = 1e-6  # nats, beyond rounding, by which it must fall
CUSP_LEAP = 200  # times the change of slope that a smooth peak would show over that step

# --- Limits and ridges ----------------------------------------------------------------------------

NEARLY_STATIONARY = 1e-4  # decrement below which an unconverged ascent is still examined
STATIONARY_ON_A_RIDGE = 1e-6  # decrement; a climb that merely ran out of steps looks flat too
NOISY_MAXIMUM = 0.5  # nats of rounding error, above which no verdict is given
FADED = 1e-6  # share of its curvature at the initial point that a weak coordinate has left
WEAK_DIRECTION = 1e-3  # curvature on a unit diagonal, below which a direction is probed
LEVEL = 1e-8  # nats that a profile may lose and still be level, if rounding is less
FALLEN = 1e-4  # nats that it must lose to have fallen, if rounding is less
TOO_ROUGH_TO_WALK = 0.01  # nats that rounding may force `LEVEL` up to
LEFT_THE_LINE = 1e-3  # nats that a straight step loses where a ridge is curved
LEFT_THE_CREST = 1.0  # nats that it loses where it must be taken in halves
SETTLING = 0.01  # SE for each step towards a limit; a slower coordinate is coming to rest
PAST_THE_LAST_DIGIT = 32.0  # e-folds; exp(-32) is lost beside 1 in a sum of a few terms
WIDEST_UNITS = 120.0  # e-folds that span any units in which data might come
AS_GOOD_AS_INFINITE = 1e6  # times a coordinate's ordinary size
TO_THE_LIMIT = 40.0  # steps along a recession direction, at which a quantity's limit is read
NOTICEABLE = 1e-3  # SE by which a quantity must move to count as at a limit, or unidentified
SAME_ERROR = 0.01  # relative change of an error along a ridge, for it to mean something
NO_PART = 1e-6  # share of a score or a step, below which it has no part in a recession direction
SOME_WAY = 5.0  # e-folds, which no ordinary maximum would leave level
PLAIN_DROP = 10.0  # nats of a profile's fall, which need not be smooth to be believed
STEADY_ASIDE = 0.05  # relative difference of the Hessians beside a point, for their mean to serve
AT_THE_PEAK = 1e-3  # SE from the top of a profile's parabola, for the maximum to be regular
CONVERGING = 0.5  # ratio of two successive changes, below which they add up to a finite limit
VANISHED = 0.05  # share of its first change that is left of a quantity whose limit is zero

# --- Densities with no upper bound ----------------------------------------------------------------

RAN_AWAY = 100.0  # e-folds from the initial point
RAN_INTO_ROUNDING = 0.1  # nats of rounding error, which ends a runaway early
RUNNING = 12.0  # e-folds that a coordinate must have gone to be part of it
STEADY_RISE = 0.2  # relative difference between the gains of two equal stretches
UNBOUNDED_RISE = 1.0  # nats that a growing row gains over 7 e-folds; a normal density gains 7

# --- Telling maxima apart -------------------------------------------------------------------------

TIE = 1e-6  # nats; of two maxima this close, the one found first is reported
SAME_HEIGHT = 1e-4  # nats; higher than the error of a quick climb
NO_DIP = 1e-5  # nats that the midpoint of one maximum found twice may be lower
CLEARLY_HIGHER = 1e-3  # nats; no interval would notice less
NEAR_A_MAXIMUM = 0.3  # nats below a known one, where a climb that is heading for it may stop
ROUNDING_MARGIN = 10  # times the rounding error, for a difference to count

# A spike: a scale has shrunk by SPIKE_SHRINK e-folds, and raised a few rows by SPIKE_ROW nats above
# any other while the median row gained under SPIKE_MEDIAN. A regular maximum is spared if it still
# leads by SPIKE_LEAD nats without its SPIKE_ROWS best rows.
SPIKE_SHRINK, SPIKE_ROW, SPIKE_MEDIAN, SPIKE_LEAD, SPIKE_ROWS = 1.5, 0.5, 0.75, 3.0, 4
SPIKE_SHARE = 0.02  # of the rows, that still count as a few

# --- Multi-start ----------------------------------------------------------------------------------

UNSEEN_SHARE = 0.17  # of starts that would find something new; four climbs to one height reach it
QUICK_CLIMB = 1e-7  # decrement; enough to tell `SAME_HEIGHT`
SEARCH_BUDGET = 1e9  # floating-point operations (half a second) for climbs while nothing is amiss
WORTH_RESCALING = 0.5  # nats for each step; smaller gains lead on to a plateau
COLLAPSING = 70.0  # e-folds; a scale that wants to move farther is not finding its units

# --- Subsamples -----------------------------------------------------------------------------------

SAMPLE_CONVERGED = 0.02  # decrement in the sample's own SE; going on lets a rare level run away
SAMPLE_VAGUE = 0.2  # error of a log scale or a logit that rests on about two dozen rows
SAMPLE_LEAD = 20  # nats of the sample, and 2 for each parameter, that all the rows will not undo
FORETOLD = 1e-3  # relative error of a surrogate's gradient and Hessian, for it to be trusted
NEAR_ENOUGH_FOR_A_HESSIAN = 0.05  # decrement, from which a surrogate carries the Hessian to the top
UNCONFIRMED_HESSIAN = 3e-7  # relative error of a Hessian that was carried there, on a disk
CARRIED_HESSIAN = 1e-5  # the same in memory, where a pass for one more digit would double the time
REPRESENTATIVE = 0.5  # relative error of a sample's Hessian, below which it lacks no direction

# --- Inference: covariances and tests -------------------------------------------------------------

SINGULAR_INFORMATION = 1e-13  # eigenvalue on a unit diagonal that is only rounding
REDUNDANT = 1e-12  # the same, for restrictions or quantities that repeat one another
SAME_COLUMN = 1e-9  # relative change in a column of a design that is only rounding
ALIASED = 1e-10  # eigenvalue, on a unit diagonal, that a generalised inverse takes for zero
SAME_DEGREES = 1e-4  # relative difference between degrees of freedom that a balanced design leaves
DEPENDENT_CONTRAST = 1e-9  # share of the largest eigenvalue, below which it is a sum of others
CONTRADICTION = 1e-4  # SE by which repeated restrictions may disagree
ROW_ON_A_KINK = 1e-6  # SE of a fitted value; a row this close is one that the maximum runs through
NO_SCORE_VARIANCE = 1e-11  # share of the scores' largest variance that is only rounding
NO_SCORES_AT_ALL = 1e-22  # their variance in SE units, where even the largest is only rounding
BLIND_SHARE = 1e-4  # of a value's slope, along directions with no score variance, that voids it
SAME_LOGLIK = 1e-4  # nats by which two fits of one model may differ; as `SAME_HEIGHT`
SAME_NOBS = 1e-9  # relative rounding in a sum of weights
ZERO_DEVIANCE = 1e-7  # a smaller one is the search's error, and a boundary's p-value leaps at zero
NULL_AT_THE_EDGE = 0.01  # nats short of the smaller fit, for an end of a support to reproduce it
SETTLED_AT_THE_EDGE = 16.0  # e-folds; there the likelihood is at its limit to about 1e-7
APPROACH_TO_THE_EDGE = 1e3  # nats, over the squared e-folds gone, that may be left to gain
LOST_CURVATURE = 1e-4  # share of it that a parameter keeps, under a null that makes it meaningless
SAME_PEAK = 0.01  # squared SE between two posterior modes that count once in the evidence

# --- Inference: profiles --------------------------------------------------------------------------
# A depth is the root of the deviance, so it is in SE where the likelihood is quadratic.

REFIT_CONVERGED = 1e-6  # decrement; it moves a depth near 2 by under a millionth
HIGHER_THAN_THE_FIT = 1e-5  # nats, beyond rounding, at which a profile has found a better maximum
DEPTH_REACHED = 1e-6  # miss at which a point is an end of the interval
DEPTH_INTERPOLATED = 3e-3  # miss from which interpolation gives the end to the same accuracy
DEPTH_NEAR = 0.3  # miss within which a point tells the profile's slope at the end
DEPTH_SHORT = 0.05  # a point this far short of the end is inside, so it need not be maximised
DIRECT_END_MISS = 2e-5  # nats for each unit of depth, for an end that was not maximised
DIRECT_END_SKEW = 0.4  # its distance from the Wald end, over the depth; farther ones are traced
DIRECT_END_STEP = 0.01  # squared SE of a last step, after which the level is worth checking
END_OF_A_LOG_SCALE = 36.0  # e-folds, where it meets the end of its support to within rounding
RESOLVED_NEAR_A_BOUND = 20.0  # e-folds from a bound other than 0 that leave a value seven digits
UNBOUNDED_PROFILE = 1e7  # units of the ray, usually SE, beyond which an end counts as infinite
NO_ERROR = 1e-13  # an error this small, relative to the estimate, is rounding
UNCHANGED = 1e-10  # relative change of a quantity that is constant when the parameters move
CLOSED_BRACKET = 1e-9  # relative width of a bracket that has closed on a jump or an edge
SAME_END = 1e-5  # relative difference between the values at its two sides, for it to be an end

# --- Inference: resampling and sampling -----------------------------------------------------------

BATCH_CONTRACTION = 0.01  # ratio of two decrements which shows that a refit is not running away
BATCH_WEAK = 1e-4  # share of the fit's curvature, below which a refit gets the full checks
FEWEST_SUCCESSES = 0.5  # share of a bootstrap's refits; with fewer, even the median is in doubt
POSTERIOR_SHIFT = 0.25  # posterior SD between the centres that start to matter for an interval
POSTERIOR_RATIO = 1.15  # the same for the spreads; a 95% interval then covers 91%
UNCERTAIN_SPREAD = 0.3  # the most Monte Carlo error in a log ratio of spreads that excuses a miss
MIXED_R_HAT, FEWEST_EFFECTIVE_DRAWS = 1.05, 100  # for a mean to be known to a tenth of an SD
GOOD_PARETO_K = 0.7  # above it, importance sampling needs too many draws to be of use
HARMLESS_RATIO = 10.0  # times the mean importance ratio; a tail that ends below it holds no chain
SAMPLER_R_HAT = 1.02  # of the worst coordinate, which among thousands passes 1.01 by chance
SAMPLER_ESS_SHARE, USUAL_DRAWS = 0.1, 4000  # of at most so many draws must be effective
LEAST_ACCEPTANCE = 0.03  # of independent proposals; with fewer, NUTS is the faster
STUCK_DRAWS = 10  # for which a point may hold a chain, before a run is too short to weigh it
MISSED_MASS = 0.003  # probability of such points; the Monte Carlo error of a 2.5% tail
DEEP_VALLEY = 15.0  # nats by which a marginal's mass must fall, for it to count as having run out
EXACT_APPROXIMATION = 1e-3  # nats that log importance ratios span when they have no tail to fit
INFLUENCE_ERROR = 5e-3  # share of a column's largest value, by which a unit not refitted may miss
TRUSTED_CURVATURE = 0.3  # share that must remain without a unit, for one step to stand for a refit
JACKKNIFE_ERROR = 5e-3  # relative, in a standard error, from units that are not refitted exactly

# --- What is read from a model --------------------------------------------------------------------

ZERO_IN_A_LAPLACIAN = 1e-9  # eigenvalue of a graph's Laplacian that is only rounding
SYMMETRIC = 1e-12  # relative miss of a matrix's symmetry that is only rounding
STEADY_INPUT = 1e-12  # share of an ODE input's size below which a change may be rounding
CENTRED = 1e-9  # a column's mean, as a share of its spread, that is only rounding
SAME_MASS = 1e-7  # nats for each effect; above the rounding of a log-determinant
NULL_PRECISION = 1e-13  # eigenvalue, as a share of the largest entry, that leaves effects free
NEGLIGIBLE_SLOPE = 1e-6  # a slope or singular value, as a share of the largest, that is none
UNMOVED_MEAN = 1e-9  # relative change of a mean that is only the rounding of terms that cancel
COLLINEAR = 1e-4  # share of a column's sum of squares that earlier ones leave, if REML rebases it
REPEATED = 1e-7  # share of a column's length that earlier ones leave, if it repeats them; R's
PINNED = 1e-6  # share of the response's spread by which an aliased column may move the mean
SAME_ROW = 1e-7  # relative change of a row's density that another order of operations may cause

# --- The second opinion, and whether two fits are one ---------------------------------------------

SECOND_OPINION = 1e-6  # absolute and relative miss of PyMC's log density that a row is allowed
SAME_CHECKSUM = 1e-11  # relative rounding in a weighted sum of hashes
SAME_DESIGN = 1e-6  # in a log-determinant, which enters the REML log-likelihood by half
SAME_AS_SAVED = 1e-10, 1e-7  # relative, and in nats: what another machine's rounding may change
NEAR_THE_SAVED = 0.01  # SE by which certifying a saved point may move it
SAME_EXACT_VALUE = 1e-9, 1e-12  # relative and absolute, for a saved estimate whose error is zero

# --- Predictions and residuals --------------------------------------------------------------------

SAME_PREDICTION = 1e-6  # of a column's range: as closely as an ODE solver repeats itself
CONTRADICTED_MEAN = 8.0  # SE of a mean of draws, which chance does not reach even with skewness
WHOLE_MASS = 1e-6  # by which a rule's probabilities may miss 1, for its moments to be used
SAME_ON_A_RIDGE = 1e-3  # nats between a new row's densities, for its prediction to be identified
HEAVIEST_TAIL = 0.8  # tail index; from 1 on there is no mean, and near it averages do not settle
LINEAR_GRADIENT = 1e-6  # relative departure from a straight line, within which a vector is Gaussian

# --- Series ---------------------------------------------------------------------------------------

FEWEST_CHANGES = 10  # of value, in a copy or function of the response that is no coincidence
FEWEST_IN_A_COPY = 4  # the same, for an array that a filter reads, which is suspect already
FEWEST_TURNS = 8  # from rising to falling or back, in a function that is no coincidence
RESCALED_COPY = 1e-10  # 1 - correlation with the original, which may be in single precision
ROUND_DIGITS = 5  # significant; two unrelated arrays may share values with so few
NEARLY_ALL = 0.95  # share of a response's values that must be distinct, and of repeats that follow
LEFT_BY_LAGS = 0.5  # share of a covariate's residual variance, below which the response sets it
EVIDENCE_OF_LAGS = 30.0  # nats; the best 3 of 2,000 unrelated lags gain about 17, and rarely 25
FULLY_EXPLAINED = 1e-12  # share of a sum of squares that is only rounding
ENOUGH_UNITS = 50  # series or steps, from which a sandwich's errors are low by only a few percent
SETTLED_SERIES = 1e-11  # relative change of a simulated series in a sweep that is its last
SAME_STEP_DENSITY = 1e-9  # relative change in a step's density once the later steps are drawn

# Differential equations: the relative error of one step of the solver.
ODE_STATE_ERROR = 1e-11  # in the state, so that the log-likelihood has no noise that matters
ODE_SENSITIVITY_ERROR = 1e-8  # in its first and second derivatives

# --- Integrals over effects -----------------------------------------------------------------------

HARMLESS_SHIFT = 0.1  # SE by which an integral's error may move the estimates
REFUSED_SHIFT = 1.0  # SE up to which an error that cannot be removed is only a finding
HARMLESS_GAP = 0.1  # nats by which it may change the log-likelihood without being added back
RULES_AGREE = 0.02  # SE and nats within which a quadrature rule is as good as a finer one
HESSIAN_OF_A_COARSER_RULE = 0.02  # relative error up to which a large model keeps it; 1% in an SE
WEAK_SCALE = 4.0  # root of the deviance 2 SE above a log scale, from which it is not drawn normal
NEGLIGIBLE_STATE = 1e-14  # posterior probability of a value that a sum may leave out
MISSING_MASS = 1e-9  # of a discrete unknown's prior that its listed values may lack, by rounding
