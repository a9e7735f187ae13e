import pytest

from pairspace.data.synthetic import draw_shapes


@pytest.fixture(scope="session")
def shapes(tmp_path_factory):
    root = tmp_path_factory.mktemp("shapes")
    draw_shapes(root, train_per_pair=4, held_out_per_pair=2)
    return root


@pytest.fixture
def stacks(monkeypatch):
    """How many heads each epoch trained."""
    from pairspace.train.trainer import Trainer

    sizes = []
    train_epoch = Trainer.train_epoch

    def counted(self, after_step=None):
        sizes.append(len(self.states))
        return train_epoch(self, after_step)

    monkeypatch.setattr(Trainer, "train_epoch", counted)
    return sizes


@pytest.fixture
def interrupt_tuning(monkeypatch):
    """Call it with the step at which to interrupt fine-tuning, once. It returns a list that grows with each step."""
    from pairspace.runs import writer
    from pairspace.train.photo_batches import PhotoBatches

    def arrange(stop_at):
        loss, steps = PhotoBatches.loss, []

        def interrupt_once(self, *arguments):
            steps.append(1)
            if len(steps) == stop_at:
                raise KeyboardInterrupt
            return loss(self, *arguments)

        monkeypatch.setattr(writer, "CHECKPOINT_SECONDS", 0)
        monkeypatch.setattr(PhotoBatches, "loss", interrupt_once)
        return steps

    return arrange
