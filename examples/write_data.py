"""Write the manual's images and table into data/, from the copies that come with scikit-learn.

The digits are from "Optical Recognition of Handwritten Digits", by E. Alpaydin and C. Kaynak (UCI
Machine Learning Repository). The diabetes table is from "Least Angle Regression", by B. Efron,
T. Hastie, I. Johnstone and R. Tibshirani (2004).
"""

import csv
from pathlib import Path

import numpy as np
from PIL import Image
from sklearn.datasets import load_diabetes, load_digits

DIGITS, NEW_DIGITS = 300, 20


def main() -> None:
    digits = load_digits()
    for number in range(DIGITS + NEW_DIGITS):
        name = f"digits/{digits.target[number]}" if number < DIGITS else "new-digits"
        (folder := Path("data", name)).mkdir(parents=True, exist_ok=True)
        pixels = np.uint8(255 - digits.images[number] * 255 / 16)
        Image.fromarray(pixels).save(folder / f"{number}.png")

    diabetes = load_diabetes(scaled=False)
    with Path("data/diabetes.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow([*diabetes.feature_names, "progression"])
        writer.writerows(np.column_stack([diabetes.data, diabetes.target]).tolist())


if __name__ == "__main__":
    main()
