"""The results in docs/factors.md, each as a mean and a standard deviation over seeds."""

import argparse
import time
from pathlib import Path

import pandas as pd

import tl_jacobian as tj
from benchmarks.harness import QUIET
from tl_jacobian import worlds
from tl_jacobian.host.loading import quiet_host


def trained(world, seed, optimizer="adam"):
    toy = tj.toy_transformer(world, seed=seed)
    tj.train_on_world(toy, world, optimizer=optimizer, seed=seed, probe_at=[], **QUIET)
    models = {"trained": toy, "untrained": tj.toy_transformer(world, seed=seed)}
    for name, model in models.items():
        report = tj.probe_factors(model, world, baseline=False, seed=1000 + seed, **QUIET)
        yield {
            "row": name,
            "dims": report.dims,
            "factored_dims": report.factored.dims(),
            "joint_dims": report.joint.dims(),
            "r2": float(report.r2.mean()),
            "token_r2": float(report.token_r2.mean()),
            "overlap": report.mean_overlap,
            "chance": report.chance_overlap,
        }


def attractor(seed):
    clean, steps = worlds.independent([worlds.mess3(0.1, 0.7)] * 4), [100, 200, 400, 800, 1600, 3200]
    for name, world in (("noisy", worlds.noisy(clean, 0.3)), ("clean", clean)):
        toy = tj.toy_transformer(world, n_layers=2, d_model=48, seed=seed)
        began = time.perf_counter()
        history = tj.train_on_world(toy, world, steps=3200, learning_rate=3e-3, probe_at=steps, seed=seed, **QUIET)
        print(f"seed {seed}, {name}: {history} in {time.perf_counter() - began:.0f} s", flush=True)
        for _, row in history.table.iloc[steps].iterrows():
            measures = row[["kl", "dims", "dims_99", "r2", "token_r2"]]
            yield {"row": f"{name}, step {row['step']:.0f}", "gap": history.factored_gap, **measures}


def template(seed):
    slots = {
        "colour": ["red", "blue", "green", "black", "white", "yellow"],
        "animal": ["cat", "dog", "horse", "bird", "rabbit", "mouse"],
        "city": ["Paris", "London", "Tokyo", "Rome", "Cairo", "New York"],
    }
    gpt2 = tj.load_model("gpt2", device="cpu")
    for name, model in (("trained", gpt2), ("untrained", tj.untrained_twin(gpt2, seed=seed))):
        text, site = "The {colour} {animal} lives in {city}.", "blocks.8.hook_resid_post"
        found = tj.factor_subspaces(model, text, slots, at=site, **QUIET)
        yield {"row": name, "overlap": found.mean_overlap, "chance": found.chance_overlap}


EXPERIMENTS = {
    "five": lambda seed: trained(worlds.five_factors(), seed),
    "muon": lambda seed: trained(worlds.five_factors(), seed, "muon"),
    "chain": lambda seed: trained(worlds.five_factor_chain(), seed),
    "attractor": attractor,
    "template": template,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.factor_results", description=__doc__)
    parser.add_argument("experiment", choices=EXPERIMENTS)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3, 4, 5])
    parser.add_argument("--keep", type=Path, help="a folder for each seed's rows; those already there are reused")
    arguments, tables = parser.parse_args(), []
    quiet_host()
    for seed in arguments.seeds:
        path = arguments.keep and arguments.keep / f"{arguments.experiment}-{seed}.csv"
        tables.append(
            pd.read_csv(path) if path and path.exists() else pd.DataFrame(EXPERIMENTS[arguments.experiment](seed))
        )
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            tables[-1].to_csv(path, index=False)
    print(pd.concat(tables).groupby("row", sort=False).agg(["mean", "std"]).to_string(float_format="%.3g"))
