# Networks and two kinds of LightGBM, weighted on validation, and in folds if the table is small.
# Name your own table and target: data.source=FILE data.target=COLUMN
data: {source: table.csv}
ensemble: {trees: [lightgbm, lightgbm], folds: auto}
