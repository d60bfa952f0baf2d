"""Everyday calls of other libraries. Each line is a function's body, whose result is `r`.

`v` has 20 numbers, `m` is 20 by 3, `labels` has 20 small integers, and `pixels` is an image.
`df` is a frame of 20 rows, `ax` is a pair of axes, and `means` is a list of `m`'s columns' means.
"""

PANDAS = """
r = df.iloc[v > 0]
r = df[v > 0]
r = df.loc[v > 0, "a"]
r = df.copy(); r.iloc[v > 0] = 0
r = df.copy(); r.loc[v > 0, "b"] = v.mean()
r = df.copy(); r["c"] = v * 2
r = df.assign(c=v, d=v.max(), e=lambda d: d.a * v)
r = df.iloc[np.argsort(v)[:5]]
r = df.a.iloc[v.argmax()]
r = df.iloc[: labels.max()]
r = df.head(labels.sum() % 7)
r = df.groupby(labels).a.sum()
r = df.groupby([labels, v > 0]).b.mean()
r = df.groupby(labels).agg(lambda column: column.sum() * v.std())
r = df[np.random.rand(20) < 0.5]
r = df.a * v + v * df.b
r = np.add(df.a, v)
r = df.a.where(v > 0, v.min())
r = df.a.isin(labels)
r = df.a.clip(v.min(), v.max())
r = df.b.fillna(v.mean())
r = df.sample(5, weights=np.abs(v), random_state=0)
r = df.set_index(labels).sort_index(kind="stable")
r = df.reindex(labels)
r = df.take(labels)
r = df @ m[:2]
r = df.a.map(lambda a: means[a % 3])
r = df.a.map(lambda a: v[a].round(1))
r = df.apply(lambda row: np.array([row.a, row.b]) @ v[:2], axis=1)
limit = labels.mean(); r = df.query("a > @limit")
r = pd.Series(means)
box = SimpleNamespace(mask=v > 0); r = df.iloc[lambda _: box.mask]
r = df.a.map(dict(enumerate(v)).get)
r = pd.Series(UserDict(a=v[0])), pd.Series(UserList(means)), pd.Series(ChainMap({"a": v[0]}))
from pandas.api.types import is_scalar; r = is_scalar(v[0])
import pandas.api.types as kinds; r = kinds.is_float(v[0])
r = {label: v[labels == label].sum() for label in np.unique(labels)}, sorted({*labels})
r = pd.Series(means).round(1).describe()
r = pd.Series(row.mean() for row in m)
r = pd.Series({label: v[labels == label].mean() for label in np.unique(labels)})
r = pd.Series(labels).map(dict(zip(np.unique(labels), "abcd")))
r = pd.Series(Counter(labels))
r = pd.Series(v, index=labels).rolling(3).mean()
r = pd.Series(v).quantile(np.linspace(0, 1, 3))
r = pd.DataFrame(m, columns=list("xyz")).corr()
r = pd.DataFrame({"v": v, "label": labels, "top": v.max()})
r = pd.DataFrame([{"step": step, "loss": mean} for step, mean in enumerate(means)])
r = pd.DataFrame(zip("xyz", means))
r = pd.DataFrame(dict(zip("xyz", means)).items())
r = pd.DataFrame([Point(*row[:2]) for row in m])
r = pd.DataFrame([Score(mean) for mean in means])
r = pd.DataFrame(list(m)).to_csv()
r = pd.unique(labels), pd.factorize(labels), pd.isna(v), pd.isna(v[0])
r = pd.cut(v, np.linspace(-3, 3, 4)), pd.qcut(v, 3)
r = pd.crosstab(labels, v > 0)
r = pd.get_dummies(labels)
r = pd.Categorical(labels), pd.Index(labels), pd.MultiIndex.from_arrays([labels, labels])
r = pd.to_datetime(labels, unit="D"), pd.to_numeric(v)
r = pd.Timestamp(labels.sum()), pd.Timedelta(v.max(), "s")
r = pd.concat([df, pd.DataFrame(m)], axis=1)
"""

MATPLOTLIB = """
r = [line.get_xydata() for line in ax.boxplot(m)["medians"]]
r = [line.get_xydata() for line in ax.plot(m)]
r = ax.plot(means)[0].get_ydata()
r = ax.plot(v, v**2, color=[0, 0, v.std() / 9])[0].get_xydata()
r = ax.scatter(m[:, 0], m[:, 1], c=labels, s=np.abs(v)).get_offsets()
r = ax.hist(v, bins=labels.max() + 2)[:2]
r = ax.hist(m)[:2]
r = ax.hist2d(v, m[:, 0])[:3]
r = [bar.get_height() for bar in ax.bar(np.arange(3), m.mean(0), yerr=m.std(0))]
r = ax.imshow(m, vmin=m.min()).get_array()
r = ax.pcolormesh(m).get_array()
r = ax.contour(m).levels
r = len(ax.violinplot(m)["bodies"])
r = ax.errorbar(np.arange(20), v, np.abs(v))[0].get_xydata()
r = ax.fill_between(np.arange(20), v, where=v > 0).get_paths()[0].vertices
r = [wedge.theta2 for wedge in ax.pie(np.abs(means))[0]]
r = ax.axhline(v.mean()).get_ydata(), ax.set_xlim(v.min(), v.max())
r = ax.text(v[0], v[1], v[2]).get_text()
r = len(ax.stackplot(np.arange(20), np.abs(m.T)))
r = ax.quiver(m[:, 0], m[:, 1], v, v).U
r = matplotlib.colormaps["viridis"](labels), matplotlib.colormaps["viridis"](v[0])
r = matplotlib.colors.Normalize()(v), matplotlib.colors.to_hex(np.abs(m[0]) / 9)
ax.plot(v); ax.figure.canvas.draw(); r = np.asarray(ax.figure.canvas.buffer_rgba()).sum()
"""

SCIPY = """
r = sparse.linalg.cg(m.T @ m, v[:3])
r = sparse.linalg.cg(sparse.linalg.LinearOperator((3, 3), lambda x: m.T @ (m @ x)), v[:3])
r = sparse.csr_array((v, (labels, np.arange(20)))) @ m
r = sparse.diags_array(v).toarray(), sparse.coo_array(m).nnz
r = sparse.linalg.svds(m, k=1, rng=0)[1]
r = linalg.solve(m[:3], v[:3]), linalg.lstsq(m, v)[0]
r = linalg.cho_solve(linalg.cho_factor(m.T @ m), v[:3])
r = linalg.expm(m[:3]), linalg.block_diag(m, v)
r = linalg.blas.dgemm(1.0, m, m.T)
a = np.asfortranarray(m[:3]); linalg.lu_factor(a, overwrite_a=True); r = a * 2
r = optimize.minimize(lambda w: np.sum((m @ w - v) ** 2), np.zeros(3)).x
r = optimize.least_squares(lambda w: m @ w - v, np.zeros(3), jac=lambda w: m).x
r = optimize.curve_fit(lambda x, a, b: a * x + b, m[:, 0], v)[0]
r = optimize.brentq(lambda x: x - v.mean(), v.min(), v.max())
r = optimize.linear_sum_assignment(m)
r = integrate.solve_ivp(lambda t, y: np.array([-y[1], y[0]]), (0, 1), v[:2]).y
r = integrate.quad(lambda x: x * means[0], 0, v.max()), integrate.simpson(v)
r = interpolate.CubicSpline(np.arange(20), v)(v[:3])
r = stats.ttest_ind(v, m[:, 0]).pvalue, stats.pearsonr(v, m[:, 1]).statistic
r = stats.norm(v.mean(), v.std()).cdf(v), stats.zscore(m), stats.mode(labels).mode
r = stats.norm.rvs(size=3, random_state=np.random.default_rng(0))
r = stats.gaussian_kde(v)(v[:2]), stats.rankdata(v)
r = signal.find_peaks(v, height=v.mean())[0], signal.savgol_filter(v, 5, 2)
r = signal.lfilter(*signal.butter(2, 0.3), v), fft.dct(v)
r = ndimage.gaussian_filter(m, v.std()), ndimage.label(m > 0)
r = np.empty((20, 3)); ndimage.uniform_filter(m, output=r); r = r + 1
r = spatial.distance.cdist(m, m), spatial.KDTree(m).query(m[0], k=2)
r = spatial.cKDTree(m).query(m[:2]), spatial.ConvexHull(m).vertices
r = special.comb(labels + 3, 2), special.factorial(labels), special.factorial(labels[0])
"""

SKLEARN = """
r = linear_model.LinearRegression().fit(m, v).predict(m)
r = linear_model.LogisticRegression(tol=v.std() / 1e4).fit(m, v > 0).predict_proba(m)
r = preprocessing.StandardScaler().fit_transform(m)
a = m * 2; preprocessing.scale(a, copy=False); r = a + 1
r = preprocessing.OneHotEncoder().fit_transform(labels[:, None]).toarray()
r = preprocessing.FunctionTransformer(lambda x: x - means[0]).fit_transform(m)
r = utils.shuffle(m, labels, random_state=0), utils.resample(v, stratify=labels, random_state=0)
r = utils.check_array(m), utils.compute_sample_weight("balanced", labels)
r = utils.extmath.randomized_svd(m, 2, random_state=0), utils.multiclass.unique_labels(labels)
r = utils.compute_class_weight("balanced", classes=np.unique(labels), y=labels)
r = decomposition.PCA(2).fit_transform(m)
r = cluster.KMeans(labels.max() + 1, random_state=0).fit_predict(m)
r = tree.DecisionTreeClassifier(random_state=0).fit(m, labels, np.abs(v)).predict(m)
r = model_selection.train_test_split(m, labels, random_state=0)
r = [v[test].sum() for _, test in model_selection.KFold(3).split(m)]
r = Search(linear_model.Ridge(), {"alpha": np.logspace(-1, 1, 3)}).fit(m, v).best_params_
r = metrics.accuracy_score(labels, m.argmax(1)), metrics.confusion_matrix(labels, m.argmax(1))
r = metrics.roc_auc_score(labels > 0, v), metrics.mean_squared_error(means, means[::-1])
r = metrics.pairwise_distances(m, metric=lambda a, b: np.abs(a - b) @ np.abs(v[:3]))
"""

PILLOW = """
r = Image.fromarray(pixels)
r = Image.fromarray(pixels[..., 0].T).resize((labels.max() + 1, 4))
r = Image.fromarray(pixels[::-1] // 2).rotate(v[0]).convert("L")
r = Image.fromarray(m.astype(np.float32)), Image.fromarray(m > 0)
r = Image.new("RGB", (2, 2), tuple(pixels[0, 0]))
r = Image.new("L", (8, 8)); ImageDraw.Draw(r).line([(0, 0), (v.max(), labels.max())], 255)
r = np.asarray(Image.fromarray(pixels).crop((0, 0, labels.max() + 1, 3))) + pixels[0, 0]
"""

STANDARD = """
r = json.dumps({"loss": v.mean(), "means": means}, indent=1)
r = json.dumps({v[0]: 1}), json.dumps(v, default=lambda array: array.tolist())
r = json.dumps(labels.sum())
r = json.dumps(SimpleNamespace(mean=v.mean()), default=vars)
r = {(labels[0], 1): {labels[1]}}
r = sqlite3.connect(":memory:").execute("select ?, ?, ?", (v.mean(), labels[0], v)).fetchone()
r = sqlite3.connect(":memory:").execute("select :x", {"x": v.mean()}).fetchone()
file = io.StringIO(); csv.writer(file).writerows([means, v[:2]]); r = file.getvalue()
r = statistics.mean(means), statistics.stdev(v), statistics.median(v)
r = datetime.timedelta(seconds=v.mean()), datetime.date.fromtimestamp(v.std() * 1e9)
mean = v.mean(); r = timedelta(hours=mean), isinstance(timedelta(), datetime.timedelta)
r = Decimal(v.mean()), Fraction(v.mean()), time.sleep(v.std() / 1e6)
r = np.ma.masked_less(v, 0).mean(), np.ma.array(m, mask=m > 0).sum(0)
r = list(ThreadPoolExecutor(1).map(lambda mask: df.iloc[mask], [v > 0]))
r = np.apply_along_axis(lambda row: df.iloc[v > 0].a.sum() * row, 1, m)
"""

CALLS = "".join((PANDAS, MATPLOTLIB, SCIPY, SKLEARN, PILLOW, STANDARD)).split("\n")
CALLS = list(filter(None, CALLS))

PRELUDE = """
import csv, dataclasses, datetime, io, json, sqlite3, statistics, time
from collections import ChainMap, Counter, UserDict, UserList, namedtuple
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from decimal import Decimal
from fractions import Fraction
from types import SimpleNamespace

import matplotlib
import numpy as np
import pandas as pd
import scipy.sparse.linalg
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from PIL import Image, ImageDraw
from scipy import fft, integrate, interpolate, linalg, ndimage, optimize, signal, sparse
from scipy import spatial, special, stats
from sklearn import cluster, decomposition, linear_model, metrics, model_selection
from sklearn import preprocessing, tree, utils
from sklearn.model_selection import GridSearchCV as Search

Point = namedtuple("Point", "x y")
Score = dataclasses.make_dataclass("Score", ["value"])
df = pd.DataFrame({"a": range(20), "b": [None, *np.linspace(0, 1, 19)]})

def axes():
    return FigureCanvasAgg(Figure((2, 2))).figure.add_subplot()
"""
