"""Which trials run, and in what order. Trials end here as the tests say, without training."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

from orchestrator.storage.run_folder import RunFolder
from orchestrator.sweep.asha import Rungs
from orchestrator.sweep.queue import TrialQueue
from orchestrator.sweep.state import SweepState

DIVERSITY, SIZE = "objective.diversity", "ensemble.size"


@pytest.fixture
def state_of(tmp_path, space_of):
    def state_of(*arguments, **sweep):
        state = SweepState(RunFolder(tmp_path), space_of(*arguments, **sweep))
        state.save()
        return state

    return state_of


def end(state, trial, loss, status="finished", **fields):
    RunFolder(trial.path).update(status=status, results={"final/validation_loss": loss}, **fields)
    state.read(trial)


def play(state, loss_of, stops=lambda _: False, most=math.inf):
    queue, order = TrialQueue(state), []
    while len(order) < most and (ready := queue.ready()):
        trial = ready[0]
        order.append(trial.name)
        if (loss := loss_of(trial.settings)) is None:
            state.fail(trial, "DivergedError: NaN")
        else:
            stopped = queue.may_prune(trial) and stops(trial.settings)
            end(state, trial, loss, "stopped" if stopped else "finished")
    return order


def test_the_control_is_added_for_the_winners_other_settings(state_of):
    state = state_of({SIZE: [2, 8], DIVERSITY: [0.5]}, seeds=2)
    order = play(state, lambda point: 1 / point[SIZE] - point[DIVERSITY])
    assert order[4:] == ["p002-s0", "p002-s1"]
    assert (state.points[2][SIZE], state.points[2][DIVERSITY]) == (8, 0)


def test_asha_spares_the_other_seeds_but_never_the_control(state_of):
    state = state_of({DIVERSITY: [0.5, 0, 1]}, seeds=2, asha=True)
    order = play(state, lambda p: abs(p[DIVERSITY] - 0.5), stops=lambda p: p[DIVERSITY] != 0.5)
    assert order == ["p000-s0", "p000-s1", "p001-s0", "p002-s0", "p001-s0", "p001-s1"]
    assert set(state.complete()) == {0, 1}


def test_the_best_stopped_point_goes_on_when_all_others_fail(state_of):
    state = state_of({DIVERSITY: [0], SIZE: [2, 3, 4]}, asha=True)
    play(state, lambda p: {2: None, 3: 0.9, 4: 0.8}[p[SIZE]], stops=lambda _: True)
    assert state.winner() == 2


def test_a_spent_budget_leaves_one_point_and_its_control(state_of):
    space = {SIZE: [2, 3, 4]}
    assert len(play(state_of(space, seeds=2, budget=1e-9), lambda p: -p[DIVERSITY])) == 4
    longer = state_of(space, seeds=2, budget=1e9)
    assert play(longer, lambda p: 1) == ["p001-s0", "p001-s1", "p002-s0", "p002-s1"]


def test_a_resume_repeats_only_what_could_end_otherwise(state_of):
    space = {DIVERSITY: [0], SIZE: [2, 3, 4, 5]}
    finished, diverged, killed, running = state = state_of(space)
    end(state, finished, 1)
    state.fail(diverged, "DivergedError: NaN")
    state.fail(killed, "OutOfMemoryError")
    RunFolder(running.path).update(status="running")
    resumed = state_of(space)
    assert RunFolder(running.path).record()["status"] == "interrupted"
    assert play(resumed, lambda _: 2) == [killed.name, running.name]


def test_ashas_rungs_survive_a_resume(state_of):
    arguments = {SIZE: [2, 3, 4]}, {"train.epochs": 27}
    first, *_ = state_of(*arguments, asha=True)
    RunFolder(first.path).set_history(
        [{"epoch": n, "validation": {"ensemble": 1 / n}} for n in range(1, 5)]
    )
    state = state_of(*arguments, asha=True)
    rungs, (_, worse, better) = Rungs(state), state
    assert list(rungs.losses) == [3, 9]
    assert rungs.should_prune(worse.name, 3, 0.4)
    assert not rungs.should_prune(better.name, 3, 0.3)
    assert not rungs.should_prune(worse.name, 3, 0.4)  # As when it goes on as the control.


@pytest.mark.parametrize("reduction", [2, 3])
def test_asha_decides_as_tunes_own_scheduler_does(state_of, reduction):
    from ray.tune.schedulers import ASHAScheduler

    state = state_of({SIZE: [2]}, {"train.epochs": 27}, asha=True, reduction=reduction)
    ours, tunes = Rungs(state), ASHAScheduler("epoch", "loss", "min", 28, 3, reduction)
    rng = np.random.default_rng(0)
    for name in map(str, range(100)):
        trial = SimpleNamespace(trial_id=name)
        tunes.on_trial_add(None, trial)
        for epoch in ours.losses:
            loss = rng.random()
            stop = tunes.on_trial_result(None, trial, {"epoch": epoch, "loss": loss}) == "STOP"
            assert ours.should_prune(name, epoch, loss) == stop
            if stop:
                break
    assert 1 < len(ours.losses[max(ours.losses)]) < 50


def test_optuna_closes_in_and_continues_after_a_resume(state_of):
    space = {DIVERSITY: {"low": 0, "high": 1}, SIZE: [2, 4], "objective.measure": ["tight", "gap"]}

    def loss(point):
        return None if point[DIVERSITY] > 0.9 else abs(point[DIVERSITY] - 0.3)

    before = play(state_of(space, search="optuna", samples=30), loss, most=12)
    state = state_of(space, search="optuna", samples=30)
    after = play(state, loss)

    assert len(set(before + after)) == len(before + after) == 31
    misses = sorted(abs(point[DIVERSITY] - 0.3) for point in state.points[15:30])
    assert misses[7] < 0.125  # Half the median miss of a blind draw.
    assert state.points[30][DIVERSITY] == 0


def test_optuna_ends_when_it_has_tried_every_point(state_of):
    state = state_of({DIVERSITY: [0, 1], SIZE: {"low": 2, "high": 3}}, search="optuna", asha=True)
    play(state, lambda p: p[DIVERSITY] + p[SIZE], stops=lambda p: p[DIVERSITY] == 1)
    assert len(state.points) == 4


def test_a_budget_keeps_back_the_controls_time(state_of):
    state = state_of({SIZE: [2, 3]}, budget=1000)
    first, _ = state
    end(state, first, 1, timing={"seconds": 1001})
    assert play(state, lambda _: 2) == ["p002-s0"]
    assert state.points[2][DIVERSITY] == 0


def test_within_a_budget_packs_grow_with_what_is_done(state_of):
    state = state_of({SIZE: [2, 3, 4, 5, 6, 7]}, budget=1e9)
    queue, counts = TrialQueue(state), []
    for _ in range(4):
        trials = queue.next_to_pack(queue.ready())
        counts.append(len(trials))
        for trial in trials:
            end(state, trial, 1)
    assert counts == [1, 1, 2, 2]


@pytest.mark.parametrize(("pack", "count"), [(1, 1), (6, 6), ("auto", 4)])
def test_optuna_is_asked_for_a_pack_at_once(state_of, pack, count):
    state = state_of({DIVERSITY: {"low": 0, "high": 1}}, search="optuna", samples=12, pack=pack)
    assert len(TrialQueue(state).ready()) == count
