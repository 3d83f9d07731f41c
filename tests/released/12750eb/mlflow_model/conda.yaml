channels:
- conda-forge
dependencies:
- python=3.11.7
- pip<=23.2.1
- pip:
  - chardet==7.8.0
  - mlflow==3.19.0
  - numpy==2.4.6
  - openpyxl==3.1.5
  - pandas==3.1.2
  - pillow==13.0.0
  - pyarrow==26.0.1
  - pydantic==2.14.4
  - safetensors==0.8.0
  - scipy==1.17.1
  - torch==2.14.1
name: mlflow-env
