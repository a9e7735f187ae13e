import pytest

from pairspace.data.shapes import draw_shapes


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    root = tmp_path_factory.mktemp("shapes")
    draw_shapes(root, train_per_pair=4, held_out_per_pair=2)
    return root


@pytest.fixture
def interrupt_tuning(monkeypatch):
    """Call it with the step at which to interrupt fine-tuning, once. It returns a list that grows with each step."""
    from pairspace.train.finetune import tuner

    def arrange(stop_at):
        step, steps = tuner.Tuner._step, []

        def interrupt_once(self, *arguments):
            steps.append(1)
            if len(steps) == stop_at:
                raise KeyboardInterrupt
            return step(self, *arguments)

        monkeypatch.setattr(tuner, "CHECKPOINT_SECONDS", 0)
        monkeypatch.setattr(tuner.Tuner, "_step", interrupt_once)
        return steps

    return arrange
