"""Compare the methods on images, from Python: scikit-learn's 1,797 handwritten digits.

The digits are a copy of the test set of "Optical Recognition of Handwritten Digits", by
E. Alpaydin and C. Kaynak (UCI Machine Learning Repository).
"""

import numpy as np
from PIL import Image
from sklearn.datasets import load_digits

import topwork


def main() -> None:
    digits = load_digits()
    images = [Image.fromarray(np.uint8(255 - pixels * 255 / 16)) for pixels in digits.images]
    rows = {"image": images[5:], "label": digits.target[5:]}
    run = topwork.compare(rows, out="runs/digits", overwrite=True)
    print("\nFive unseen digits:", digits.target[:5], "read as", run.load().predict(images[:5]))


if __name__ == "__main__":
    main()
