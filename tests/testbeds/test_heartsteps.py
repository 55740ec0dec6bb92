import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

from jitaikit.core.contracts import Batch
from jitaikit.core.loop import simulate_days
from jitaikit.environments.testbed import TestbedEnvironment
from jitaikit.errors import InputError
from jitaikit.testbeds.heartsteps import get_variant_names, load_heartsteps_testbed
from jitaikit.testbeds.prespecified_actions import PrespecifiedActions


@pytest.mark.filterwarnings("ignore:.*no strength")
@pytest.mark.parametrize("variant", get_variant_names())
def test_trajectories_match_reference_implementation(shared_directory, variant):
    golden = json.loads((shared_directory / "golden/bagged_env.json").read_text())
    cases = [case for case in golden["cases"] if case["variant"] == variant]
    testbed = load_heartsteps_testbed(shared_directory / "data/bagged-testbed", variant)
    mediator_model = replace(
        testbed.models["M"], residuals=np.nan_to_num(testbed.models["M"].residuals)
    )
    environment = TestbedEnvironment(
        replace(testbed, models={**testbed.models, "M": mediator_model})
    )
    batch = Batch(tuple(str(case["user"]) for case in cases), range(1), 100, 5)
    actions = np.stack([case["A"] for case in cases], axis=-1)
    days = list(
        simulate_days(environment, PrespecifiedActions(actions, testbed.graph.arms), batch, [0])
    )
    for participant_index, case in enumerate(cases):
        for name in "CM":
            actual = [
                [step.values[name][participant_index, 0] for step in day.steps] for day in days
            ]
            np.testing.assert_allclose(actual, case[name], rtol=0, atol=golden["atol"])
        for name in "ERO":
            actual = [day.night[name][participant_index, 0] for day in days]
            np.testing.assert_allclose(actual, case[name], rtol=0, atol=golden["atol"])


def test_load_heartsteps_testbed_warns_of_missing_coefficients(shared_directory):
    with pytest.warns(UserWarning, match="theta_C for E_lag1, R_lag1"):
        load_heartsteps_testbed(shared_directory / "data/bagged-testbed", "RC")


@pytest.mark.parametrize(
    ("key", "value"),
    [("theta_M", [1, 2]), ("theta_R", "x"), ("resid_C", [0.1]), ("E0", None), ("resid_R", [])],
)
def test_load_heartsteps_testbed_names_invalid_file_and_key(shared_directory, tmp_path, key, value):
    source_directory = shared_directory / "data/bagged-testbed"
    shutil.copyfile(source_directory / "params_std_V2.json", tmp_path / "params_std_V2.json")
    (tmp_path / "params_env_V2").mkdir()
    (tmp_path / "params_env_V2/user_ids.txt").write_text("3\n")
    parameters = json.loads((source_directory / "params_env_V2/params_env_3.json").read_text())
    (tmp_path / "params_env_V2/params_env_3.json").write_text(
        json.dumps({**parameters, key: value})
    )
    with pytest.raises(InputError, match=f"params_env_3.json: {key}"):
        load_heartsteps_testbed(tmp_path, "vanilla")
