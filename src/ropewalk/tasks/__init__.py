"""Operations on whole models: converting, fusing, describing, scoring, benchmarking and downloading."""
