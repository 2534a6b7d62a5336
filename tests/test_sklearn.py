"""`ag.sklearn.KNeighborsTransformer`, through scikit-learn itself."""

import pickle

import numpy as np
import pytest
from support.searching import DEVICES

import anygemm as ag

pytest.importorskip("sklearn")
from scipy.spatial.distance import cdist
from sklearn import cluster, datasets, manifold, neighbors
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import parametrize_with_checks
from threadpoolctl import threadpool_limits

Transformer = ag.sklearn.KNeighborsTransformer
ROWS, LABELS = datasets.make_blobs(300, 20, centers=3, random_state=0)


@parametrize_with_checks([Transformer(), Transformer(mode="connectivity", metric="cosine")])
def test_the_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("mode", ["distance", "connectivity"])
@pytest.mark.parametrize("metric", ["minkowski", "sqeuclidean", "cosine"])
@pytest.mark.parametrize("device", DEVICES)
def test_the_graph_is_scikit_learns(device, metric, mode):
    rows, options = ROWS.astype(np.float32), {"mode": mode, "metric": metric, "n_neighbors": 7}
    ours, theirs = Transformer(**options, device=device).fit(rows), neighbors.KNeighborsTransformer(**options).fit(rows)
    for graph, expected in [
        (pickle.loads(pickle.dumps(ours)).transform(rows[:50] + 0.1), theirs.transform(rows[:50] + 0.1)),
        (ours.kneighbors_graph(mode=mode), theirs.kneighbors_graph(mode=mode)),
    ]:
        assert type(graph) is type(expected)
        np.testing.assert_array_equal(graph.indptr, expected.indptr)
        np.testing.assert_allclose(graph.data, expected.data, rtol=1e-4, atol=1e-6)
        assert (graph.indices == expected.indices).mean() > 0.99


@pytest.mark.parametrize("metric", ["hamming", "jaccard"])
def test_bits_have_scipys_distances(metric):
    bits = np.vstack((ROWS > 8, np.zeros((2, 20), bool)))
    distances, _ = Transformer(metric=metric).fit(bits).kneighbors(bits)
    np.testing.assert_allclose(distances, np.sort(cdist(bits, bits, metric))[:, :5], atol=1e-7)


@pytest.mark.filterwarnings("error::sklearn.exceptions.EfficiencyWarning")
def test_dbscan_and_tsne_take_the_graph():
    found, expected = (
        make_pipeline(each(n_neighbors=40), cluster.DBSCAN(eps=6, metric="precomputed")).fit_predict(ROWS)
        for each in (Transformer, neighbors.KNeighborsTransformer)
    )
    np.testing.assert_array_equal(found, expected)
    assert found.max() >= 2
    tsne = manifold.TSNE(metric="precomputed", init="random", perplexity=5, max_iter=250, random_state=0)
    with threadpool_limits(1):  # Its threads spin, which takes long on a busy machine.
        points = make_pipeline(Transformer(n_neighbors=16), tsne).fit_transform(ROWS)
    assert neighbors.KNeighborsClassifier().fit(points, LABELS).score(points, LABELS) > 0.9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": "manhattan"}, "use one of"),
        ({"p": 1}, "p is 1"),
        ({"mode": "x"}, "mode is"),
        ({"metric": "hamming"}, "0 and 1"),
    ],
)
def test_what_it_cannot_do_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        Transformer(**options).fit(ROWS)
