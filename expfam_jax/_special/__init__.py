"""Special functions and samplers that keep their digits, in their derivatives too."""

from expfam_jax._special.functions.differences import (
    exact_difference,
    itakura_saito,
    product_difference,
)
from expfam_jax._special.functions.elementary import across, log1p, log_ratio, sum_rows
from expfam_jax._special.functions.exponents import LOG_TWO, log_positive, scaled_exp, split_log
from expfam_jax._special.functions.gamma import HALF_LOG_TWO_PI, gamma_entropy, lgamma
from expfam_jax._special.functions.gamma_ratios import inverse_digamma
from expfam_jax._special.functions.logistic import log_or_minus_inf, logsumexp, softplus
from expfam_jax._special.functions.matrices import Definite
from expfam_jax._special.functions.rises import log_growth, small_rise
