"""Find every minimum of Himmelblau's function with a tilt, and see which starts lead to which."""

from matplotlib import pyplot

import jaxgd


def himmelblau(p):
    x, y = p["x"], p["y"]
    return (x**2 + y - 11) ** 2 + (x + y**2 - 7) ** 2 + x + y


bounds = ({"x": -5, "y": -5}, {"x": 5, "y": 5})
m = jaxgd.multistart(himmelblau, 8192, bounds=bounds)
for x, y, value, count in zip(m.minima.x["x"], m.minima.x["y"], m.minima.fun, m.minima.count):
    print(f"f({x:6.3f}, {y:6.3f}) = {value:6.3f}, from {count} starts")
swarm = jaxgd.particle_swarm(himmelblau, bounds)
print(swarm)

runs = [
    jaxgd.minimize(himmelblau, {"x": 0, "y": -1}, method=method, history=True)
    for method in (jaxgd.GD(0.01), "bfgs", "newton")
]
figure, axes = pyplot.subplots(1, 3, figsize=(14, 4), layout="constrained")
jaxgd.plot.basins(m, ax=axes[0])
jaxgd.plot.path(runs[0], himmelblau, limits=[(-5, 5), (-5, 5)], ax=axes[1])
jaxgd.plot.convergence(*runs, ax=axes[2])
figure.savefig("global_search.png")
assert len(m.minima.fun) == 4
assert abs(swarm.fun - m.fun) < 1e-9
