"""An LSTM that reads an image as a sequence of eight rows."""

from digits import train
from torch import Tensor, nn


class RowReader(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(8, 48, batch_first=True)
        self.head = nn.Linear(48, 10)

    def forward(self, images: Tensor) -> Tensor:
        outputs, _ = self.lstm(images.squeeze(1))
        scores: Tensor = self.head(outputs[:, -1])
        return scores


if __name__ == "__main__":
    train(RowReader, epochs=80, lr=5e-3)
