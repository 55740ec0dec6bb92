import pytest

import jitaikit


def test_departures_rejects_date_for_undated_log():
    trial = jitaikit.simulate(algorithm="random", days=2)
    with pytest.raises(jitaikit.InputError, match=r"`by`.*'date'"):
        jitaikit.replay(trial.log, trial.study).departures("date")
