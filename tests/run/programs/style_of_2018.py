# A classifier and a recurrent model, written as people wrote for PyTorch 0.4.
import argparse
import json
import os

import torch
import torch.backends.cudnn as cudnn
import torch.nn.functional as F
from torch import nn
from torch.autograd import Variable

parser = argparse.ArgumentParser()
parser.add_argument("--no-cuda", action="store_true")
parser.add_argument("--gpu", default="3")
args = parser.parse_args()
cuda = not args.no_cuda
if cuda:
    os.environ["CUDA_VISIBLE_DEVICES"] = args.gpu
    assert torch.cuda.is_available(), "this needs a GPU"
    cudnn.benchmark = True
torch.manual_seed(1)
if cuda:
    torch.cuda.manual_seed(1)
    print("cuDNN", cudnn.version(), "on", torch.cuda.get_device_name(0))
FloatTensor = torch.cuda.FloatTensor if cuda else torch.FloatTensor
LongTensor = torch.cuda.LongTensor if cuda else torch.LongTensor


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(1, 4, 3)
        self.norm = nn.BatchNorm2d(4)
        self.drop = nn.Dropout2d()
        self.rnn = nn.LSTM(9, 8, batch_first=True)
        self.fc = nn.Linear(8, 3)

    def forward(self, x):
        x = F.max_pool2d(F.relu(self.drop(self.norm(self.conv(x)))), 2).view(x.size(0), 4, 9)
        self.rnn.flatten_parameters()
        hidden = Variable(x.data.new(1, x.size(0), 8).zero_()), Variable(FloatTensor(1, x.size(0), 8).zero_())
        x = self.rnn(x + Variable(FloatTensor(*x.size()).normal_(0, 0.1)), hidden)[0][:, -1]
        return F.log_softmax(self.fc(F.dropout(x, training=self.training)), dim=1)


model = Net()
if cuda:
    model = nn.DataParallel(model).cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5)
data = torch.utils.data.TensorDataset(torch.randn(32, 1, 8, 8), torch.randint(3, (32,)))
loader = torch.utils.data.DataLoader(data, batch_size=8, shuffle=True, num_workers=1, pin_memory=cuda)
losses = []
for _ in range(2):
    for images, labels in loader:
        if cuda:
            images = images.cuda(non_blocking=True)
        optimizer.zero_grad()
        loss = F.nll_loss(model(Variable(images)), Variable(labels.type(LongTensor)))
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 5)
        optimizer.step()
        losses.append(float(loss.data.cpu().numpy()))
    torch.save({"state_dict": model.state_dict(), "optimizer": optimizer.state_dict()}, "model.pth.tar")
    model.load_state_dict(torch.load("model.pth.tar")["state_dict"])
print(json.dumps({"losses": losses, "device": loss.device.type}))
