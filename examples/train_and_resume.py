"""Trains a small model from TFRecord shards. Kill it at any moment and start it again: it ends with the same weights.

python examples/train_and_resume.py s3://bucket/demo-run
"""

import hashlib
import sys

import numpy as np
import torch

import aiocontainer as ac
import aiocontainer.torch

EPOCHS, SAVE_EVERY = 3, 20


def write_data(folder):
    points = np.random.default_rng(0).normal(size=(4096, 8))
    with ac.blocking.ShardedTFRecordWriter(
        folder + "/train-{:05d}.tfrecord", max_records=1000, overwrite=True
    ) as writer:
        writer.write_columns({"x": points, "y": points[:, 0] * points[:, 1] > 0})


def main(folder):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    model = torch.nn.Sequential(torch.nn.Linear(8, 64), torch.nn.ReLU(), torch.nn.Dropout(0.1), torch.nn.Linear(64, 2))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    features = {"x": ac.Fixed("float32", [8]), "y": ac.Fixed("int64")}
    loader = ac.torch.DataLoader(ac.Dataset(folder + "/train-*", features, batch_size=32, shuffle=True))
    parts = {"model": model, "optimizer": optimizer, "loader": loader}

    with ac.blocking.Checkpoints(folder + "/checkpoints", keep=2) as run:
        step, location = run.latest() or (0, None)
        if location:
            state = ac.blocking.load(location, framework="torch")
            for name, part in parts.items():
                part.load_state_dict(state[name])
            torch.set_rng_state(state["rng"])
            print(f"resumed at step {step}", flush=True)
        else:
            write_data(folder)

        while loader.epoch < EPOCHS:
            for batch in loader:
                optimizer.zero_grad()
                loss = torch.nn.functional.cross_entropy(model(batch["x"]), batch["y"])
                loss.backward()
                optimizer.step()
                step += 1
                if step % SAVE_EVERY == 0:
                    run.save(
                        step, {name: part.state_dict() for name, part in parts.items()} | {"rng": torch.get_rng_state()}
                    )
                    print(f"saved step {step}, loss {loss.item():.3f}", flush=True)

    weights = b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
    print(f"after {step} steps the weights are {hashlib.sha256(weights).hexdigest()[:16]}")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "demo-run")
