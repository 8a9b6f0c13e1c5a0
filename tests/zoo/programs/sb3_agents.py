"""Stable-Baselines3 trains PPO, and then SAC, which has three optimizers and target networks."""

import _marks
from stable_baselines3 import PPO, SAC
from stable_baselines3.common.evaluation import evaluate_policy


def train(algorithm, environment, steps, **options):
    name = algorithm.__name__
    agent = algorithm("MlpPolicy", environment, seed=0, policy_kwargs={"net_arch": [16]}, **options)
    agent.learn(steps)
    _marks.result(f"{name} weights", agent.policy.state_dict())
    _marks.phase(f"{name} trained")
    agent.save(name)
    rewards = evaluate_policy(algorithm.load(name), agent.get_env(), n_eval_episodes=1)
    _marks.result(f"{name} rewards", rewards)


train(PPO, "CartPole-v1", 192, n_steps=64, batch_size=32, n_epochs=2)
_marks.phase("PPO dropped")
train(SAC, "Pendulum-v1", 50, learning_starts=30, batch_size=16, buffer_size=100)
_marks.phase("SAC dropped")
