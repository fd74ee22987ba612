"""Every threshold of warm-up. `python -m benchmarks.ablation` measures a change to any of them.

Unless a comment says otherwise, densities are compared in nats and lengths in the frame's units.
"""

# Initial particles
START_RADIUS = 2.0  # around `init`
RELATIVE_START_RADIUS = 1e-4  # of a large entry of `init`, where float32 would round the radius
CLOSE_START_PERIOD = 8  # one particle in this many starts closer, in case the support is small
CLOSEST_START = 1e-8  # as a fraction of the radius

# Budget and early termination
MAX_ITERATIONS = 3000
MAX_GRADIENTS = 100_000  # for each particle
MAX_SPREAD = 1e16  # of the positions; their squares would soon overflow float32
MIN_STEP_SIZE = 1e-9
UNBOUNDED_GROWTH = 1e3  # of a coordinate's spread, which suggests a flat direction
UNBOUNDED_MAX_OFFSET = 30  # in spreads; an ensemble that far from 0 has traveled instead
FIRST_INSPECTION = 400  # gradients; most warm-ups end sooner. The interval then doubles
COLLAPSED_STEP_SIZE = 1e-3  # too short for the longest trajectory to cross the target
INSPECTION_STALLED_ROUNDS = 10  # while the density still rises, its rounding error is no fault

# Burn-in
NEWTON_STEP_SIZE = 2.0  # the midpoint scheme's step to the mode of a unit normal
STEP_GROWTH, STEP_SHRINKAGE = 2.0, 0.3  # of a particle's step, if accepted and if rejected
INITIAL_GRADIENT_RATIO = 1.5  # a start steeper than this many medians begins with a shorter step
MIN_IMPROVEMENT = 0.3  # times √dim: a smaller rise of the median log density is a stall
MAX_STALLED_ROUNDS = 6
MAX_MEAN_SCORE = 0.1  # squared; it is 0 at stationarity
MAX_LAGGING_FRACTION = 0.003
MAX_BURN_IN_ROUNDS = 300
ROUNDS_PER_EXTRA_STEP = 30  # a slow burn-in lengthens its trajectories by one step this often

# Outlier particles. Pairs hold the values in burn-in and in tuning.
LEADING_QUANTILE = (0.9, 0.98)  # of the log density and mass, from which deficits are measured
MAX_UNWEIGHTED_SIZE = (2, 5)  # in medians of |z| or |g|; larger particles weigh less in a fit
MAX_LAG_ROUNDS = (3, 8)  # a lagging particle is restarted after this many without progress
MIN_PROGRESS = 1 / 8  # of its deficit, in one round
MIN_TRIED_MULTIPLIER = 1e-6  # in burn-in, rejections at longer steps do not count as lag rounds
MIN_DEFICIT = 12  # a particle lags beyond this deficit, plus the next times √dim
DEFICIT_PER_ROOT_DIM = (1.5, 5)  # if one coordinate is `DISTANT_RATIO` medians out, and if not
DISTANT_RATIO = 3
UNMIXED_SEARCH_ITERATIONS = 5  # a particle that has not moved for longer shortens its own step
MAX_UNMIXED_ITERATIONS = 24  # after these it is restarted, if it meets the next two conditions
MIN_MASS_DEFICIT = 3
MAX_UNMIXED_FRACTION = 0.07  # more particles than this indicate a mode

# Affine frame
MAX_DENSE_DIM = 1024
MIN_LOW_RANK_PARTICLES = 32
MAX_RANK = 32
PARTICLES_PER_RANK = 8
COVARIANCE_RIDGE = 1e-4  # relative to the largest entry
MAX_SCALE_RATIO = (300.0, 1.4)  # of a fitted scale to the ensemble's spread, in the two phases
NONLINEAR_SCALE_RATIO = 3.0  # the same, inside a nonlinear fit

# Step size and trajectory length
MAX_NUM_STEPS = 512
STEP_RAMP = (2, 8)  # a, b: round n of tuning allows a·n + n²/b more steps than burn-in would
MAX_STEP_SIZE = 3.0
TARGET_REJECTION_RATE = 0.25  # for short steps; long ones undersample tails, so they get less
LONG_STEP_SIZE = 1.5  # from here on, the target is about half
LOW_ACCEPTANCE_WEIGHT = 8.0  # the extra weight of a trajectory with almost no chance
STEP_SIZE_FACTOR_RANGE = (0.3, 3.0)  # of the change in one round
ADAPTATION_RATE = 0.7  # of the logarithms of the step size and the time multiplier
TARGET_BLOCKED_RATE = 0.4  # of trajectories that end outside the support
TIME_FACTOR_RANGE = (0.3, 1.3)  # of the change in one round
QUARTER_PERIOD = 1.7  # a little over π/2, since the jitter shortens the mean time
POWER_ITERATIONS = 4  # in each round, for the widest direction
WIDTH_RATE, TAIL_WIDTH_RATE = 0.5, 0.25  # of the moving averages
TAIL_WIDTH_TOLERANCE = 1.15
MAX_TAIL_WIDTH_SLOPES = (5, 3)  # bound the tail width by the width's excess over 1, and by itself
STEP_COUNT_TOLERANCE = 0.1  # the excess of a step that is not worth another one
MAX_STEPS_PER_GRADIENT_LENGTH = 4  # finer steps than this cure no rejection
JITTER_EXPONENT_RANGE = (2, 10)  # for long trajectories, which could resonate, and for one step
JITTER_RATES = ((1.03, 0.1), (1.12, 1))  # (width, how fast the exponent falls with each step)
FORCE_ACCEPT_GAIN = 2  # times (1 + √dim), which only a lagging particle is likely to gain
FORCE_ACCEPT_ROUNDS = 4  # of tuning, in which the last lagging particles may skip the test
ROUNDS_PER_LENGTH_INCREMENT = 12  # a long warm-up saves time with more transitions per round
MAX_ROUND_LENGTH = 8

# Stationarity
MAX_CORRELATION = 0.15  # a window ends when no moment's correlation exceeds it beyond the noise
CORRELATION_NOISE_FACTOR = 1.2  # of the expected largest correlation
DRIFT_STANDARD_ERRORS = 1.5  # beyond the expected largest drift, for a window to fail
MAX_STANDARDIZED_VALUE = 5  # clips outliers in the correlations and the structure search
MIN_WINDOW_DRAWS = 256  # of all the particles together
STATIONARY_WINDOWS = (2, 5)  # in a row, with little noise and with much
WINDOWS_PER_NOISE = 10  # within that range, for each unit of the expected largest correlation
CORRELATION_RANGE = (0.1, 0.9)  # within which a window can estimate the autocorrelation time
MIN_STATIONARY_RATIO = 1.5  # of the rounds so far to the round of the last drift
MAX_STEP_SIZE_CHANGE = 0.2  # in its logarithm, in the last round; else that step may diverge

# Schedule of nonlinear fits
MIN_NONLINEAR_PARTICLES = 128
MAX_NONLINEAR_DIM = 4096  # the structure search takes dim² memory
NONLINEAR_WIDTH = 1.15  # a fit is tried if the affine frame leaves a direction this wide
ROUNDS_BETWEEN_FITS = (9, 4)  # before and after the ensemble is stationary
MAX_FITS = 8
MAX_TAIL_FITS = 3  # the most that a poor fit to the tails alone can call for
NEGLIGIBLE_LOSS = 0.15  # a Fisher divergence, or a reduction in it, that is not worth a fit
TAIL_LOSS_RANGE = (0.1, 0.3)  # the tolerated excess divergence in the tails follows the bulk's
TAIL_LOSS_WEIGHT = 0.2  # in the score of a refit
MIN_GAIN = (0.2, -0.3)  # to adopt a new structure, and a refit, which may trade bulk for tails
MIN_REFIT_GAIN = 0.1  # to fit again
LONG_TRAJECTORY_STEPS = 10  # fitting goes on while trajectories are this long

# Structure of the nonlinear frame. Scores are in units of the noise, (2 + 2·log dim)/particles.
MAX_STRUCTURE_PARTICLES = 4096
MIN_EDGE_SCORE = 4  # to try a fit, and to stand out as a parent
MIN_SKEW_SCORE = 12  # to try a fit without any edge
EDGE_SCORE_OFFSET = 1 / 3  # small, so that weak edges to many children add up
EDGE_WEIGHTS = (0.7, 0.6)  # in a parent's score: of every edge, and extra of a child's strongest
SHARED_MEAN_WEIGHT = 10
SKEW_WEIGHT, SKEW_OFFSET = 0.03, 6  # a skewed coordinate is likely the logarithm of a scale
SCALE_SCORE_WEIGHT = 0.1  # breaks ties between candidate parents
MIN_SCALE_SCORE = 0.01  # in nats; a parent with more of it than of location gets no shift
MAX_PARENT_MARGIN = 0.2  # of the best parent's score, by which another must gain from being one
MAX_RIDGE_WIDTH = 0.5  # a child with a smaller residual sd is initialized by least squares
MAX_LOG_WEIGHT = 4  # of a particle in that regression, from its guessed precision

# Optimization of the nonlinear frame
MAX_FIT_PARTICLES = 2048
MAX_FIT_STEPS = 24
MIN_UPDATE_NORM = 0.03  # in sds; a smaller step ends the fit
SKEW_DELAY_STEPS = 3  # until the coupling fits, the skew would only hide its errors
LEARNING_RATE = 0.7
COUPLING_DAMPING = (0.003, 0.0005)  # for a new structure, and for a refit, which begins closer
SKEW_DAMPING = 0.02
WEIGHT_DECAY = 1e-4
MAX_UNWEIGHTED_FIT_SIZE = 8  # as `MAX_UNWEIGHTED_SIZE`, relative to the geometric mean
HUBER_THRESHOLD = 3
TAIL_ERROR_SCALE = 10  # a tail point whose children have this squared error gets half the weight

# Tail training points
TAIL_FACTOR = (1.5, 0.7)  # a parent's offset grows by the first, plus the second per sd of it
MAX_TAIL_OFFSET = 3  # in sds, for that growth
RADIAL_TAIL_GROWTH = 0.5  # of the offsets of all parents together, over √(their number)
MAX_TAIL_DEFICIT = 8  # for each dimension; a lower point has left the target
HEAVY_TAIL_RATIO = 1.3  # of a tail's extent at 3 sds to a normal's
TAIL_PREFERENCE = 60  # a tail that is 1% lighter than the heaviest gets about half the depth

# Secondary modes
MAX_MODE_SEARCH_STEPS = 12
MAX_MODE_DEFICIT = 5  # of its log mass, below the ensemble's
MIN_MODE_PROGRESS = 0.01  # of that deficit, in one step
MAX_CANDIDATE_LOSS = 10  # that a point may lose in one step, as a draw near a mode does by chance
MAX_CANDIDATE_DEFICIT_RATIO = 10  # to the best abandoned point's deficit
MODE_SEPARATION = (0.1, 2)  # all but this fraction lie this many times as far out as any particle
MODE_PARTICLE_PERIOD = 8  # one particle in this many moves to the mode
