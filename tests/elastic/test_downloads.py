"""A newcomer fetches the large tensors before it is admitted, while the others train."""

import pytest
import torch

import bluefog_lite as bf
from bluefog_lite.elastic import pieces, prefetch
from bluefog_lite.elastic.admission import Participant
from tests.support.training import flat, train

STEPS, NEWCOMER = 80, 3
JOINS = bf.Fault("join", NEWCOMER, 100)
MODEL_BYTES = 4 * 300 * 500


class Job:
    """Notes each rank's state before each step, and what the donors send."""

    def __init__(self, monkeypatch, short_pause=-1):
        monkeypatch.setattr(prefetch, "SHORT_PAUSE", short_pause)
        monkeypatch.setattr(pieces, "PIECE_VALUES", 10_000)
        self.states, self.pieces_from, self.bytes_in_the_pause = {}, [], 0
        answer, answer_visitor = Participant._answer, Participant._answer_visitor

        def answer_in_the_pause(participant, request):
            state = answer(participant, request)
            moments = state.get("optimizer", {}).get("state", {}).values()
            for part in (state.get("parameters", {}), *moments):
                self.bytes_in_the_pause += sum(getattr(x, "nbytes", 0) for x in part.values())
            return state

        def answer_beforehand(participant, endpoint, question):
            if "piece" in question:
                self.pieces_from.append(participant._group.rank)
            return answer_visitor(participant, endpoint, question)

        monkeypatch.setattr(Participant, "_answer", answer_in_the_pause)
        monkeypatch.setattr(Participant, "_answer_visitor", answer_beforehand)

    def run(self, *faults, dtype=torch.float32, **options):
        def main():
            torch.manual_seed(bf.rank())
            model = torch.nn.Sequential(torch.nn.Linear(300, 500), torch.nn.Linear(500, 3))
            model[1].weight.data = model.to(dtype)[1].weight.data.T.contiguous().T
            inner = torch.optim.AdamW(model.parameters(), 1e-3)
            optimizer = bf.DistributedOptimizer(inner, model, **options)

            def loss():
                return (model(torch.randn(8, 300, dtype=dtype)) - 1).square().mean()

            for step in range(optimizer.steps_taken, STEPS):
                second_moment = inner.state.get(model[0].weight, {}).get("exp_avg_sq")
                self.states[bf.rank(), step] = flat(model), step and second_moment.mean().item()
                train(model, optimizer, [step], loss=loss)
            return bf.live_ranks()

        self.live = bf.simulate(main, 4, faults=[JOINS, *faults])[NEWCOMER]
        step = min(at for rank, at in self.states if rank == NEWCOMER)
        self.own, self.moment = self.states[NEWCOMER, step]
        self.others, self.moments = zip(
            *(self.states[r, step] for r in self.live[:-1]), strict=True
        )
        self.step = step

    def check_that_the_state_is_that_of_the_job(self):
        others = torch.stack(self.others)
        mean, step = others.mean(0), self.others[0] - self.states[self.live[0], self.step - 1][0]
        assert (self.own - mean).norm() < (others - mean).norm(dim=1).max() + 5 * step.norm()
        assert 0.9 * min(self.moments) < self.moment < 1.1 * max(self.moments)


@pytest.mark.parametrize(
    "options",
    [{}, {"compression": "1bit"}, {"dtype": torch.bfloat16}, {"algorithm": "async_push_sum"}],
    ids=str,
)
def test_several_members_send_pieces_and_little_is_left_for_the_pause(monkeypatch, options):
    (job := Job(monkeypatch)).run(**options)
    job.check_that_the_state_is_that_of_the_job()
    if "algorithm" not in options:
        assert set(job.pieces_from) == {0, 1, 2} and job.bytes_in_the_pause < 1000


def test_catching_up_brings_the_newcomer_closer(monkeypatch):
    distances = []
    for bits in [prefetch._CATCHING_UP, ()]:
        monkeypatch.setattr(prefetch, "_CATCHING_UP", bits)
        (job := Job(monkeypatch)).run()
        distances.append((job.own - torch.stack(job.others).mean(0)).norm())
    assert distances[0] < distances[1]


@pytest.mark.parametrize("kind", ["kill", "freeze"])
@pytest.mark.parametrize("after", [50, 62, 75])
def test_the_download_survives_the_loss_of_a_source(monkeypatch, kind, after):
    (job := Job(monkeypatch)).run(bf.Fault(kind, 1, after))
    assert job.live == [0, 2, 3] and 1 in job.pieces_from and job.bytes_in_the_pause < 1000
    job.check_that_the_state_is_that_of_the_job()


@pytest.mark.parametrize(
    ("short_pause", "options"), [(1e9, {}), (-1, {"algorithm": "gradient_allreduce"})]
)
def test_a_quick_download_or_equal_replicas_get_an_exact_copy(monkeypatch, short_pause, options):
    (job := Job(monkeypatch, short_pause)).run(**options)
    assert any(map(job.own.equal, job.others)) and job.bytes_in_the_pause > 3 * MODEL_BYTES
