"""Trains a small classifier on handwritten digits of 8 × 8 pixels. It needs the `examples` extra.

The data is the copy that scikit-learn ships of "Optical Recognition of Handwritten Digits", by E. Alpaydin and
C. Kaynak (UCI Machine Learning Repository).
"""

from sklearn.datasets import load_digits

from ropewalk import nn, optim
from ropewalk import tensor as T

EPOCHS = 30


def main() -> None:
    pixels, digits = load_digits(return_X_y=True)  # [1797, 64], from 0 to 16
    model = nn.Sequential(nn.Linear(64, 128), T.relu, nn.Linear(128, 10))
    optimizer = optim.AdamW(lr=optim.cosine(1e-2, EPOCHS, per="epoch"), weight_decay=0.01)
    dataset = optim.Dataset(pixels / 16, digits)
    history = optim.fit(model, dataset, "cross_entropy", optimizer, epochs=EPOCHS, batch_size=32, val_split=0.2)
    print(f"Training: {history[-1].training}")
    print(f"Held out: {history[-1].validation}")


if __name__ == "__main__":
    main()
