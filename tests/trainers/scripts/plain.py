"""A loop that prints its loss, and saves after each epoch."""

import torch
from record import learning_rate, options, publish, stepped

torch.manual_seed(0)
x = torch.randn(40, 4)
y, model, losses = x.sum(1, keepdim=True), torch.nn.Linear(4, 1), []
optimizer = torch.optim.SGD(model.parameters(), learning_rate(0, 0.02))
for epoch in range(epochs := options.epochs[0]):
    for index, rows in enumerate(torch.randperm(40).split(4)):
        optimizer.zero_grad()
        (loss := torch.nn.functional.mse_loss(model(x[rows]), y[rows])).backward()
        optimizer.step()
        stepped(0, step := 10 * epoch + index + 1)
        losses.append(round(loss.item(), 4))
        print(f"Epoch [{epoch + 1}/{epochs}], Step [{index + 1}/10], Loss: {loss.item():.4f}")
    print(f"val loss {(score := torch.nn.functional.mse_loss(model(x), y).item()):.6f}")
    torch.save(model.state_dict(), "model.pt")
publish(0, [each.detach().numpy() for each in model.parameters()], score=score, losses=losses)
