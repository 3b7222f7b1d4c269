"""Two real processes on gloo, against one."""

import local_ranks
import pytest

from tests.serving import models
from tests.serving.fastdeploy.conftest import float_folder
from tests.serving.fastdeploy.harness import load
from tests.serving.offline import scratch


def quantized(kind, convert, options, seed=0):
    stored, _ = convert(models.tensors(kind, seed=seed))
    return models.write(scratch(), kind, stored, quantization_config=options)


def test_two_ranks_match_one(capfd):
    awq, gpt_oss = (
        quantized("deepseek", models.as_awq, models.AWQ),
        quantized("gptoss", models.as_mxfp4, models.MXFP4),
    )
    cases = [
        f"experts_apart {float_folder('ernie')} --quantization wint8",
        f"experts_apart {float_folder('ernie', 'paddle')} --quantization wint8 --load_choices default",
        f"experts_apart {float_folder('gptoss')} --quantization wint8",
        f"experts_apart {awq}",
        f"experts_apart {gpt_oss}",
        f"both {quantized('qwen3moe', models.as_modelopt, models.MODELOPT)}",
        f"tensor_parallel {awq}",
        f"tensor_parallel {gpt_oss}",
        f"tensor_parallel {quantized('qwen2', models.as_gptq, models.GPTQ)}",
        f"tensor_parallel {float_folder('glm')} --quantization wint4",
        f"reloading {float_folder('glm')} {float_folder('glm', seed=1)} --quantization wint4",
        f"reloading {awq} {quantized('deepseek', models.as_awq, models.AWQ, seed=1)}",
    ]
    status = local_ranks.run(2, ["-m", "tests.serving.fastdeploy.rank", *cases], timeout=900)
    out, err = capfd.readouterr()
    assert status == 0 and out.count("passed") == 2 * len(cases), out + err


def test_balancing_of_experts_is_refused():
    flags = (
        "--quantization",
        "wint8",
        "--enable_expert_parallel",
        "--eplb_config",
        {"redundant_experts_num": 2},
    )
    with pytest.raises(NotImplementedError, match="redundant_experts_num"):
        load(float_folder("qwen3moe"), *flags, ranks=2)
