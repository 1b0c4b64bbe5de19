"""A real Dask scheduler with two worker processes, on the loopback address."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
from conftest import QUICK
from distributed import Client, LocalCluster

import unecho
from unecho.progress import Progress
from unecho.runs import cluster as runs_cluster

LOOPBACK = {
    "host": "127.0.0.1",
    "dashboard_address": None,
    "scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"},
}


def test_a_sweep_matches_the_local_run_though_a_worker_is_killed(
    study_run, model_folder, facts_file, tmp_path
):
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, memory_limit=None, **LOOPBACK) as cluster,
        Client(cluster, set_as_default=False) as client,
        ThreadPoolExecutor(1) as thread,
    ):
        pids = client.run(os.getpid)
        sweep = thread.submit(
            unecho.study,
            model_folder,
            tmp_path,
            seeds=[0, 1],
            cluster=cluster.scheduler_address,
            facts=facts_file,
            **QUICK,
        )
        busy = []
        while not busy and not sweep.done():
            time.sleep(0.01)
            if any(tmp_path.glob("*seed0/tables/examples.csv")):
                busy = [worker for worker, tasks in client.processing().items() if tasks]
        os.kill(pids[busy[0]], signal.SIGKILL)
        comparison = sweep.result(timeout=300)
    assert comparison.tables["recovery"]["run"].unique().tolist() == ["tiny, seed 0", "tiny, seed 1"]
    first, second = (unecho.report(folder) for folder in sorted(tmp_path.glob("*-seed*")))
    assert set(first.tables) == set(study_run.tables)
    for name, table in study_run.tables.items():
        pd.testing.assert_frame_equal(first.tables[name], table, atol=1e-3, obj=name)
    assert not first.tables["heads"].equals(second.tables["heads"])
    pooled = pd.read_csv(tmp_path / "comparison" / "tables" / "claims_over_seeds.csv")
    means = pd.concat([first.tables["claims"]["ours"], second.tables["claims"]["ours"]], axis=1).mean(axis=1)
    averaged = pooled["claim"] != "That is so for every seed"
    assert pooled["ours"][averaged].tolist() == pytest.approx(means[averaged].tolist())
    assert comparison.verdict[0].startswith("tiny, over the seeds 0, 1. Verdicts on the paper's 27 claims")
    assert "claims over seeds</h2>" in comparison.report.read_text()


def test_a_wait_for_workers_and_a_lost_scheduler_are_both_said(
    model_folder, facts_file, tmp_path, monkeypatch
):
    said = []
    monkeypatch.setattr(Progress, "say", lambda _self, message: said.append(message))
    monkeypatch.setattr(runs_cluster, "SECONDS_BETWEEN_NOTES", 0.2)
    with ThreadPoolExecutor(1) as thread, LocalCluster(n_workers=0, **LOOPBACK) as cluster:
        address = cluster.scheduler_address
        study = thread.submit(
            unecho.study, model_folder, tmp_path, cluster=address, facts=facts_file, **QUICK
        )
        while not said and not study.done():
            time.sleep(0.01)
        assert "the scheduler has no workers" in said[0]
        cluster.close()
        with pytest.raises(unecho.UnechoError, match=f"scheduler at {address} was lost"):
            study.result(timeout=60)
