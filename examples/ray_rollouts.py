"""A trainer actor that updates two rollout actors after each step, through Ray Direct Transport.

    python examples/ray_rollouts.py

The rollouts play a contextual bandit, and the trainer learns from what they played. The driver only
passes references: each rollout reads the weights straight from the trainer's memory.
"""

from typing import Any

import ray
import torch

import tensorweir.integrations.ray

ACTIONS, BATCH = 8, 256

State = dict[str, torch.Tensor]
Episodes = tuple[torch.Tensor, torch.Tensor, torch.Tensor]

tensorweir.integrations.ray.install()


def new_policy() -> torch.nn.Module:
    nn = torch.nn
    return nn.Sequential(nn.Linear(ACTIONS, 64), nn.Tanh(), nn.Linear(64, ACTIONS))


class Trainer:
    def __init__(self) -> None:
        self.policy = new_policy()

    @ray.method(tensor_transport="tensorweir")
    def weights(self) -> State:
        return self.policy.state_dict()

    def learn(self, *batches: Episodes) -> float:
        """One step of REINFORCE. It runs after the rollouts, so nobody is reading the weights."""
        contexts, actions, rewards = map(torch.cat, zip(*batches, strict=True))
        chosen = self.policy(contexts).log_softmax(1).gather(1, actions)
        loss = -(chosen * (rewards - rewards.mean())).mean()
        parameters = list(self.policy.parameters())
        for parameter, gradient in zip(
            parameters, torch.autograd.grad(loss, parameters), strict=True
        ):
            parameter.detach().sub_(gradient)
        return rewards.mean().item()


class Rollout:
    def __init__(self) -> None:
        self.policy = new_policy().requires_grad_(False)

    def play(self, weights: State) -> Episodes:
        """An action is rewarded if its feature is the context's largest."""
        self.policy.load_state_dict(weights, assign=True)
        contexts = torch.randn(BATCH, ACTIONS)
        actions = torch.multinomial(self.policy(contexts).softmax(1), 1)
        return contexts, actions, (actions == contexts.argmax(1, keepdim=True)).float()


def main(steps: int = 30) -> None:
    trainer: Any = ray.remote(Trainer).remote()
    receiver = ray.remote(enable_tensor_transport=True)(Rollout)  # type: ignore[call-overload]
    rollouts = [receiver.remote() for _ in range(2)]
    for step in range(steps):
        weights = trainer.weights.remote()
        batches = [rollout.play.remote(weights) for rollout in rollouts]
        print(f"step {step}: reward {ray.get(trainer.learn.remote(*batches)):.2f}")


if __name__ == "__main__":
    ray.init(include_dashboard=False)
    main()
