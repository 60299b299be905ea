from pathlib import Path

import pytest
import torch
import yaml

from flashover.datamodules import Table
from flashover.errors import InputError
from tests.support import cli, only, rows

VALUES = [[34, 1250.5, -0.25], [51, 98000, 0.5], [27, 310.75, 0]]
FORMS = {
    "plain": "age,income,rate,label\n34,1250.5,-0.25,no\n51,98000,0.5,yes\n27,310.75,0,no\n",
    "german excel": "\ufeffLoans;;;\r\n;;;\r\nage;income;rate;label\r\n34;1.250,5;-0,25;no\r\n51;98.000;0,5;yes\r\n"
    "27;310,75;0;no\r\n;;;\r\n",
    "formatted": "sep=,\nAge, Income, Rate, Label,\n"
    '34,"$1,250.50",(25%),no,\n51,"$98,000.00",50%,yes ,\n27,$310.75,0%,no,',
    "pandas": ",age,income,rate,label\n0,34.0,1.2505e3,-.25,no\n1,51.0,98000.0,.5,yes\n2,27.0,310.75,0.0,no\n",
    "joined": "label\tage\tincome\trate\nno\t34\t1 250.5\t−0.25\n\nlabel\tage\tincome\trate\nyes\t51\t98000\t0.5\n"
    "no\t27\t310.75\t0\n",
}


def table(text, **options):
    Path("loans.csv").write_text(text, encoding="utf-8", newline="")
    return Table("loans.csv", classes=["no", "yes"], **options)


@pytest.mark.parametrize("form", FORMS)
def test_a_table_reads_the_same_however_it_was_saved(form):
    data = table(FORMS[form])
    assert (data.test_set.images.tolist(), data.test_set.labels.tolist()) == (VALUES, [0, 1, 0])
    assert (data.bounds, data.whole_columns) == (([27, 310.75, -0.25], [51, 98000, 0.5]), [0])


def test_columns_are_found_by_name():
    data = table("name,b,paid,a\nAnn,2,1,1\nBo,4,0,3\n", label="paid", columns=["a", "b"])
    assert (data.test_set.images.tolist(), data.test_set.labels.tolist()) == ([[1, 2], [3, 4]], [1, 0])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b,label\n1,2,0\n3,,1\n4,5,0\n", "Line 3 .* nothing for b"),
        ("a,b,label\n1,red,0\n3,blue,1\n", "'red' for b"),
        ("a,b,label\n1,nan,0\n3,4,1\n", "'nan' for b"),
        ("a,b,label\n1,2,0\n3,4,5,1\n1,2,0\n", "Line 3 .* more cells"),
        ("a,b,label\n1,2,0\n3,4,1\n4,6,\n", "Line 4 .* no label"),
        ("a;b;label\n1.250;2;0\n3;4;1\n", "1.250 could have decimals or thousands"),
        ("a;b;label\n1.5;2,5;0\n3;4;1\n", "'2,5' for b"),
        ("a,b,c\n1,2,0\n", "which column"),
        ("a,a,label\n1,2,0\n", "one column called a"),
        ("1,2,0\n3,4,1\n", "needs a header"),
        ("a,b,label\n", "no rows"),
        ("", "no table"),
    ],
)
def test_a_table_that_leaves_a_doubt_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        table(text).test_set  # noqa: B018


@pytest.mark.slow
def test_a_checkpoint_finds_its_columns_in_a_file_that_orders_them_otherwise():
    values = torch.cat([torch.randint(-5, 6, (200, 1)), 2 * torch.rand(200, 1) - 1], 1).tolist()
    Path("a.csv").write_text("steps,level,paid\n" + "".join(f"{n},{x},{int(x > 0)}\n" for n, x in values))
    Path("b.csv").write_text("paid;level;steps\n" + "".join(f"{int(x < 0)};{-x};{n}\n" for n, x in values[:40]))
    network = {"class_path": "torch.nn.Linear", "init_args": {"in_features": 2, "out_features": 2}}
    model = {"network": network, "optimizer": {"class_path": "torch.optim.Adam", "init_args": {"lr": 0.3}}}
    data = {"class_path": "Table", "init_args": {"root": "a.csv", "label": "paid", "batch_size": 16}}
    Path("fit.yaml").write_text(yaml.safe_dump({"model": {"class_path": "Victim", "init_args": model}, "data": data}))
    checkpoint = only(cli("fit", "--config=fit.yaml", "--trainer.max_epochs=4"), "last.ckpt")
    attack = (
        "--attacks+=PGD",
        "--attacks.eps=[1,0.5]",
        "--attacks.bounds=[[-5,-1],[5,1]]",
        "--attacks.whole_columns=[0]",
    )
    found = rows(only(cli("test", "--ckpt_path", checkpoint, "--data.root=b.csv", *attack), "samples.csv"))
    verdicts = [(abs(x), row["broken"] == "True") for (_, x), row in zip(values, found, strict=False)]
    assert all(broken == (size < 0.5) for size, broken in verdicts if abs(size - 0.5) > 0.25)
    assert len(found) == 40
