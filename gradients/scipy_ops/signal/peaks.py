"""The compiled parts of `find_peaks` that give only positions, which carry no gradient."""

from scipy.signal import _peak_finding_utils

from gradients.declare import discrete

discrete(_peak_finding_utils._local_maxima_1d, _peak_finding_utils._select_by_peak_distance)
