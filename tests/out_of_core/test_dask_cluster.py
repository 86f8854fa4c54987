"""Fits on worker processes, which are sent the model and may die."""

import os

import dask
import dask_cases as cases
import numpy as np
import pytest
from dask_cases import arrays, assert_same_fit, both
from distributed import Client, LocalCluster

import pointfit as pf


@pytest.fixture(scope="module")
def client():
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


@pytest.mark.parametrize("family", [cases.penalised, cases.negative_binomial, cases.ordinal])
def test_families(client, family, tmp_path):
    model, data = family()
    frame = cases.parquet(cases.table(data), tmp_path)
    assert_same_fit(*both(model, data, cases.columns(frame)))


def test_persisted_data_and_a_shared_table(client):
    model, data = cases.grouped()
    lazy = {name: array.persist() for name, array in arrays(data, (0, 1, 999, 2000)).items()}
    assert_same_fit(*both(model, data, lazy))


def test_an_error_on_a_worker_says_where(client):
    model, data = cases.linear()
    data["X"][2999, 1] = np.nan
    with pytest.raises(pf.ModelError, match=r"partition 4.*NaN in row 2999"):
        pf.fit(model, data=arrays(data))


def test_the_bootstrap_runs_on_every_worker(client):
    model, data = cases.logistic()
    fit = pf.fit(model, data=arrays(data, 400))

    def executed():
        return client.run(lambda dask_worker: dask_worker.state.executed_count)

    before = executed()
    found = pf.bootstrap(fit, 20, random_seed=0)
    assert all(count > before[worker] for worker, count in executed().items())
    with dask.config.set(scheduler="synchronous"):
        expected = pf.bootstrap(fit, 20, random_seed=0)
    np.testing.assert_allclose(found.draws["beta"], expected.draws["beta"], rtol=1e-9)


def test_a_worker_dies_in_the_third_pass(client, tmp_path):
    model, data = cases.logistic()
    log, workers = tmp_path / "reads", set(client.run(os.getpid).values())

    def read(block, block_id=None):
        if block_id[0] == 2:
            with log.open("a") as file:
                file.write(f"{os.getpid()}\n")
            if len(log.read_text().split()) == 3 and os.getpid() in workers:
                os._exit(1)
        return block

    lazy = arrays(data)
    lazy["X"] = lazy["X"].map_blocks(read, meta=data["X"][:0])
    assert_same_fit(*both(model, data, lazy))
    readers = list(map(int, log.read_text().split()))
    assert len(readers) > 3
    assert readers[2] in workers - set(client.run(os.getpid).values())
