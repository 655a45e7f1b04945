"""A user's subclass of an engine."""

import dataclasses
import json

from airflow_llm_provider.engines import VLLM
from airflow_llm_provider.runtimes import Process
from tests.support.jobs import MODEL


@dataclasses.dataclass(kw_only=True)
class EagerVLLM(VLLM):
    swap_space: int = 4

    def launch(self, site):
        launch = super().launch(site)
        args = [*launch.args, "--enforce-eager", "--swap-space", str(self.swap_space)]
        return dataclasses.replace(launch, args=args, env={**launch.env, "WHERE": site.host})


def test_a_subclass_can_change_its_launch(bench):
    runtime = Process(**{name: value for name, value in bench.fake.engine()["runtime"].items() if name != "kind"})
    bench.write(1)
    assert bench.run(engine=EagerVLLM(model=MODEL, revision="0" * 40, swap_space=8, runtime=runtime))["new_rows"] == 1
    start = json.loads((bench.fake.folder / "start-0").read_text())
    assert (start["argv"][-3:], start["env"]["WHERE"]) == (["--enforce-eager", "--swap-space", "8"], "127.0.0.1")
