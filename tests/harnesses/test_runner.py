"""The arguments of a comparison."""

import pytest

from vldac_lib.errors import UsageError
from vldac_lib.harnesses.config import HarnessConfig
from vldac_lib.harnesses.runner import compare_models


@pytest.mark.parametrize(
    ("harness_config", "message"),
    [
        (HarnessConfig(lmms_eval="erqa"), "has no lmms_eval"),
        (HarnessConfig(lmms_eval="erqa", harness_python="nowhere"), "nowhere has no lmms_eval"),
        (HarnessConfig(balrog="."), "no checkout"),
        (HarnessConfig(images=True), "one of --lmms-eval and --balrog"),
    ],
)
def test_a_missing_harness_is_reported_before_any_file_is_written(harness_config, message, tmp_path):
    config_path = tmp_path / "config.yaml"
    config_path.touch()
    with pytest.raises(UsageError, match=message):
        compare_models(harness_config, str(tmp_path), seed=0, blind=False, sampler="transformers")
    assert list(tmp_path.iterdir()) == [config_path]
