"""Fit Gaussian splats to an image, with a ka kernel as one operation of a PyTorch training loop.

The kernel paints each pixel with all the splats, back to front. Only that forward pass is written here: PyTorch gets
its gradient from ka, and takes care of the rest of the model and of the optimiser.
"""

import argparse
import math
import sys

import torch
from tqdm import trange

import ka


@ka.kernel
def paint(image, centres, scales, angles, colours, opacities):
    row, column = ka.global_id()
    real = image.dtype.type
    y, x = real((row + 0.5) / image.shape[0]), real((column + 0.5) / image.shape[1])
    red = green = blue = real(1)
    for n in range(len(centres)):
        dx, dy = x - centres[n, 0], y - centres[n, 1]
        cos, sin = math.cos(angles[n]), math.sin(angles[n])
        along, across = (cos * dx + sin * dy) / scales[n, 0], (cos * dy - sin * dx) / scales[n, 1]
        alpha = opacities[n] * math.exp(-(along**2 + across**2) / 2)
        red += alpha * (colours[n, 0] - red)
        green += alpha * (colours[n, 1] - green)
        blue += alpha * (colours[n, 2] - blue)
    image[row, column, 0], image[row, column, 1], image[row, column, 2] = red, green, blue


def painted(size, centres, scales, angles, colours, opacities):
    image = centres.backend.empty((size, size, 3), centres.dtype)
    paint(image, centres, scales, angles, colours, opacities, ndrange=(size, size))
    return image


# ka.jit makes each step cheap. With out_shapes, torch.compile and torch.export can trace the operation too.
render = ka.torch.function(ka.jit(painted), out_shapes=lambda size, *splats: (size, size, 3))


class Splats(torch.nn.Module):
    def __init__(self, count, target):
        super().__init__()
        self.size, centres = len(target), torch.rand(count, 2)
        column, row = (centres * self.size).long().T
        self.centres = torch.nn.Parameter(centres)
        self.log_scales = torch.nn.Parameter(torch.full((count, 2), math.log(0.7 / math.sqrt(count))))
        self.angles = torch.nn.Parameter(math.pi * torch.rand(count))
        self.colours = torch.nn.Parameter(target[row, column].logit(0.05))
        self.opacities = torch.nn.Parameter(torch.zeros(count))

    def forward(self):
        scales, colours, opacities = self.log_scales.exp(), self.colours.sigmoid(), self.opacities.sigmoid()
        return render(self.size, self.centres, scales, self.angles, colours, opacities)


def sunset(size):
    """The image to fit."""
    y, x = torch.meshgrid(*[(torch.arange(size) + 0.5) / size] * 2, indexing="ij")
    image = torch.lerp(
        torch.tensor([0.15, 0.25, 0.6]), torch.tensor([1.0, 0.55, 0.3]), (y[..., None] / 0.7).clamp(max=1)
    )
    image[(x - 0.62) ** 2 + (y - 0.42) ** 2 < 0.14**2] = torch.tensor([1.0, 0.9, 0.5])
    image[y > 0.62 + 0.08 * torch.sin(7 * x)] = torch.tensor([0.3, 0.2, 0.35])
    image[y > 0.8 + 0.06 * torch.cos(5 * x + 1)] = torch.tensor([0.05, 0.2, 0.15])
    return image


def decibels(image, target):
    """The peak signal-to-noise ratio."""
    return -10 * math.log10(torch.nn.functional.mse_loss(image, target).item())


def fit(splats, target, steps):
    shapes = [parameter for parameter in splats.parameters() if parameter is not splats.centres]
    optimiser = torch.optim.Adam([{"params": [splats.centres], "lr": 0.005}, {"params": shapes, "lr": 0.05}])
    for step in (bar := trange(steps, desc="Adam", unit="step")):
        optimiser.zero_grad()
        loss = torch.nn.functional.mse_loss(splats(), target)
        loss.backward()
        optimiser.step()
        if step % 10 == 0:  # reading the loss waits for the device
            bar.set_postfix(loss=f"{loss.item():.2e}", refresh=False)


def draw(images, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.3), layout="constrained")
    for axes, (title, image) in zip(figure.subplots(1, len(images)), images.items()):
        axes.imshow(image.clamp(0, 1).cpu().numpy())
        axes.set(title=title, xticks=[], yticks=[])
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--size", type=int, default=64, help="pixels along each side")
    parser.add_argument("--splats", type=int, default=100)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--picture", default="splats.png", help="where to save the images")
    args = parser.parse_args()
    if min(args.size, args.splats, args.steps) < 1:
        parser.error("there must be at least one pixel, one splat and one step.")
    if args.device == "cuda" and not torch.cuda.is_available():
        sys.exit("PyTorch has no CUDA device here. Leave out --device.")
    torch.manual_seed(0)
    target = sunset(args.size)
    splats, target = Splats(args.splats, target).to(args.device), target.to(args.device)
    start = splats().detach()
    fit(splats, target, args.steps)
    result = splats().detach()
    before, after = decibels(start, target), decibels(result, target)
    print(f"Signal to noise on {args.device}: {before:.1f} dB at the start, {after:.1f} dB in the result")
    draw({"target": target, "start": start, f"{args.splats} splats": result}, args.picture)
    print(f"Saved {args.picture}")


if __name__ == "__main__":
    main()
