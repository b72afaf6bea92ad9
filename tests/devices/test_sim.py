import torch


def test_values_travel(device, other_device):
    assert torch.arange(3).to(device).to(other_device).tolist() == [0, 1, 2]
