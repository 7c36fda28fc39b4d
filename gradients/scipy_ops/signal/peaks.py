"""The compiled parts of `find_peaks` that give only positions, which carry no gradient."""

from gradients.declare import discrete
from gradients.private import private

_peak_finding_utils = private("scipy.signal._peak_finding_utils")

discrete(_peak_finding_utils._local_maxima_1d, _peak_finding_utils._select_by_peak_distance)
