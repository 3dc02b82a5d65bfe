"""Which body mass index is usual for a boy of each age? README.md credits the data."""

from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib import pyplot

import nestla

boys = pd.read_csv(Path(__file__).with_name("boys.csv"))
centiles = [0.03, 0.1, 0.5, 0.9, 0.97]

# Growth is fastest in the first year, which the square root stretches out.
curve = "s(sqrt(age))"
model = nestla.fit(boys, f"bmi ~ {curve}", family="shash", formulas={"sigma": curve, "skew": curve})
print(model.summary())

# Quantile regression assumes no distribution, so it is a check on the one above.
check = nestla.fit(boys, f"bmi ~ {curve}", family=nestla.Quantile(0.9), noise_formula=curve)

ages = pd.DataFrame({"age": np.linspace(0.2, 4.6, 200) ** 2})
figure, axes = pyplot.subplots(figsize=(8, 5), layout="constrained")
axes.scatter(boys.age, boys.bmi, s=2, color="0.75")
for name, line in model.quantiles(ages, centiles).items():
    axes.plot(ages.age, line, color="C0")
    axes.annotate(f" {float(name):.0%}", (ages.age.iloc[-1], line.iloc[-1]), va="center")
axes.plot(ages.age, check.predict(ages)["mean"], "C1--", label="90% by quantile regression")
axes.set(xlabel="Age, years", ylabel="Body mass index, kg/m²")
axes.legend()
figure.savefig("growth_chart.png")

below = model.quantiles(boys[::4], centiles).gt(boys.bmi[::4], axis=0)
print(f"\nThe share of boys below each centile:\n{below.mean().round(3).to_string()}")
