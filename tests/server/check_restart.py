"""What a client saved outlives the server."""

import pytest
import tinker
from serving import PATIENCE, assert_same, serving, teach
from tiny import save_lettered


def test_after_a_kill_a_client_resumes_to_the_same_weights(tmp_path):
    model = save_lettered(tmp_path / "model")
    with serving(model, tmp_path) as server:
        with server.client() as service:
            trainer = server.trainer(service)
            teach(trainer, 2)
            path = trainer.save_state("half").result(PATIENCE).path
            teach(trainer, 2)
            unbroken = server.weights(trainer)
        server.job.process.kill()
        assert server.job.finish() == -9

    with serving(model, tmp_path) as server, server.client() as service:
        listed = server.rest.list_checkpoints(trainer.model_id).result(PATIENCE).checkpoints
        assert [checkpoint.checkpoint_id for checkpoint in listed] == ["external_weights/export", "weights/half"]
        resumed = service.create_training_client_from_state_with_optimizer(path).result(PATIENCE)
        teach(resumed, 2)
        assert_same(server.weights(resumed), unbroken)

        without_moments = service.create_training_client_from_state(path).result(PATIENCE)
        teach(without_moments, 2)
        with pytest.raises(AssertionError, match="not equal"):
            assert_same(server.weights(without_moments), unbroken)

        (file,) = tmp_path.glob("kept/checkpoints/half-*/adapter_model.safetensors")
        file.write_bytes(file.read_bytes()[:-4] + b"oops")
        with pytest.raises((tinker.TinkerError, ValueError), match="is damaged"):
            service.create_training_client_from_state(path).result(PATIENCE)
