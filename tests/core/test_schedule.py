import pytest

import jitaikit


@pytest.mark.parametrize("weekday", ["sunday", "Sunday", 6, 6.0])
def test_weekday_is_normalised(weekday):
    assert jitaikit.Schedule(weekday=weekday).weekday == "Sunday"


@pytest.mark.parametrize("weekday", [["Sunday"], {"day": 6}, 7, "Sun"])
def test_invalid_weekday_raises_input_error(weekday):
    study = {"slots": 1, "outcome": {"column": "steps"}, "updates": {"weekday": weekday}}
    with pytest.raises(jitaikit.InputError, match="weekday") as error:
        jitaikit.algorithm("random", study=study)
    assert repr(weekday) in str(error.value)
