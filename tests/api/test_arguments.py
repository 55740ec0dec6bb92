import pytest

import jitaikit


def test_scalar_is_coerced_to_list_and_integral_float_to_count():
    actual = jitaikit.compare(algorithms="always", variants="neg", days=5.0, repeats=2, jobs=1.0)
    expected = jitaikit.compare(algorithms=["always"], variants=["neg"], days=5, repeats=2, jobs=1)
    assert actual.gains.equals(expected.gains)
    with pytest.raises(jitaikit.InputError, match=r"jobs.*1\.5"):
        jitaikit.compare(jobs=1.5)


def test_unknown_keyword_raises_input_error():
    with pytest.raises(jitaikit.InputError, match=r"`repeat`.*`repeats`"):
        jitaikit.compare(repeat=2)
