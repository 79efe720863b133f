"""Time every schedule that the schedulers propose for each large part of the workloads.

    python sweep.py --only layer_norm_train

The first line under a part is the default. Beside each time is the estimate of schedule/cost.py. This is the evidence
behind the constants in fx_fuser/schedule, and behind the `Rates` in fx_fuser/target.py.
"""

import argparse
import statistics
from pathlib import Path

import torch
from workloads import Inputs
from yardstick import make_step, seeds_for, workloads_in

from fx_fuser import toolchain
from fx_fuser.backend import compile_module
from fx_fuser.compile.bench import microseconds, trial
from fx_fuser.compile.fusion import compile_fusion
from fx_fuser.frontend.graph import FusedSegment
from fx_fuser.ir.facts import Facts
from fx_fuser.options import Options
from fx_fuser.plan.access import traffic
from fx_fuser.schedule import default_schedule, proposals
from fx_fuser.schedule.cost import Estimator
from fx_fuser.schedule.search import can_search

SMALLEST_BYTES = 4 << 20


def problems_of(work):
    graphs, found = [], {}

    def record(problem):
        schedule = default_schedule(problem)
        if sum(traffic(access, problem.facts) for access in problem.major) > SMALLEST_BYTES:
            found.setdefault(trial(problem, schedule)[0].kernel.name, problem)
        return schedule

    def backend(gm, inputs):
        return compile_module(gm, inputs, Options(), lambda role, graph: graphs.append(graph))

    torch.compiler.reset()
    make_step(torch.compile(work.fn, backend=backend), work.args, seeds_for(work))()
    for step in (step for graph in graphs for step in graph.steps if isinstance(step, FusedSegment)):
        compile_fusion(step.compiled.fusion, step.compiled.device.target, Facts(), choose=record)
    return list(found.values())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--file", default=str(Path(__file__).with_name("workloads.py")))
    parser.add_argument("--only", nargs="+", help="workload names")
    options = parser.parse_args()
    builders = workloads_in(options.file)

    parts = []
    for name in options.only or builders:
        for problem in problems_of(builders[name](Inputs())):
            schedules = list(dict.fromkeys(proposals(problem)))
            rivals = [schedule for schedule in schedules if schedule.scheduler == schedules[0].scheduler]
            others = [schedule for schedule in schedules if schedule not in rivals][:1]
            parts.append((name, problem, {schedule: trial(problem, schedule) for schedule in rivals + others}))
    kernels = [launch.kernel for *_, trials in parts for launches in trials.values() for launch in launches]
    launchers = dict(zip((k.name for k in kernels), toolchain.build(kernels, parts[0][1].target), strict=True))
    losses = []
    for name, problem, trials in parts:
        times = microseconds(list(trials.values()), launchers.__getitem__, problem.facts, torch.device("cuda"))
        print(f"{name}: the default takes {times[0] / min(times):.2f} times the best")
        losses.append(times[0] / min(times))
        estimator = Estimator(problem.part, problem.target, problem.facts) if can_search(problem) else None
        for schedule, time in zip(trials, times, strict=True):
            estimate = f"estimated {estimator.microseconds(schedule):6.1f}" if estimator else ""
            print(f"  {time:7.1f} us ", estimate, " |".join(str(schedule).splitlines()), flush=True)
    print(f"in geomean the defaults take {statistics.geometric_mean(losses):.3f} times the best")


if __name__ == "__main__":
    main()
