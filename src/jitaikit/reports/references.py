"""The bibliography of the reports' methods sections."""

# Each key is a substring of the in-text citation.
_REFERENCES = {
    "Benjamini": "Benjamini Y, Hochberg Y. Controlling the false discovery rate: a practical and "
    "powerful approach to multiple testing. Journal of the Royal Statistical Society B 57:289-300, "
    "1995.",
    "Boruvka": "Boruvka A, Almirall D, Witkiewitz K, Murphy SA. Assessing time-varying causal "
    "effect moderation in mobile health. Journal of the American Statistical Association "
    "113:1112-1121, 2018.",
    "Cohn": "Cohn ER, Qian T, Murphy SA. Sample size considerations for micro-randomized trials "
    "with binary proximal outcomes. Statistics in Medicine 42:2777-2796, 2023. "
    "doi:10.1002/sim.9748.",
    "Gao et al.": "Gao D, Lai H-Y, Klasnja P, Murphy S. Harnessing causality in reinforcement "
    "learning with bagged decision times. Proceedings of Machine Learning Research 258:658-666, "
    "2025.",
    "Ghosh": "Ghosh S, Kim R, Chhabria P, Dwivedi R, Klasnja P, Liao P, Zhang K, Murphy S. Did we "
    "personalize? Assessing personalization by an online reinforcement learning algorithm using "
    "resampling. Machine Learning 113:3961-3997, 2024.",
    "Holm": "Holm S. A simple sequentially rejective multiple test procedure. Scandinavian "
    "Journal of Statistics 6:65-70, 1979.",
    "Liao et al. (2016": "Liao P, Klasnja P, Tewari A, Murphy SA. Sample size calculations for "
    "micro-randomized trials in mHealth. Statistics in Medicine 35:1944-1971, 2016.",
    "Liao et al. (2020": "Liao P, Greenewald K, Klasnja P, Murphy S. Personalized HeartSteps: a "
    "reinforcement learning algorithm for optimizing physical activity. Proceedings of the ACM on "
    "Interactive, Mobile, Wearable and Ubiquitous Technologies 4(1), 2020. doi:10.1145/3381007.",
    "Liu et al.": "Liu X, Qian T, Bell L, Chakraborty B. Incorporating nonparametric methods for "
    "estimating causal excursion effects in mobile health with zero-inflated count outcomes. "
    "Biometrics 80(2), 2024. doi:10.1093/biomtc/ujae054.",
    "Mancl": "Mancl LA, DeRouen TA. A covariance estimator for GEE with improved small-sample "
    "properties. Biometrics 57:126-134, 2001.",
    "Phipson": "Phipson B, Smyth GK. Permutation p-values should never be zero: calculating exact "
    "p-values when permutations are randomly drawn. Statistical Applications in Genetics and "
    "Molecular Biology 9(1), article 39, 2010.",
    "Qian (2025": "Qian T. Distal causal excursion effects: modeling long-term effects of "
    "time-varying treatments in micro-randomized trials. Biometrics 81(4), 2025. "
    "doi:10.1093/biomtc/ujaf134.",
    "Qian et al.": "Qian T, Yoo H, Klasnja P, Almirall D, Murphy SA. Estimating time-varying "
    "causal excursion effects in mobile health with binary outcomes. Biometrika 108:507-527, 2021. "
    "doi:10.1093/biomet/asaa070.",
    "Russo": "Russo DJ, Van Roy B, Kazerouni A, Osband I, Wen Z. A tutorial on Thompson sampling. "
    "Foundations and Trends in Machine Learning 11(1):1-96, 2018.",
    "Trella": "Trella AL, Zhang KW, Jajal H, Nahum-Shani I, Shetty V, Doshi-Velez F, Murphy SA. A "
    "deployed online reinforcement learning algorithm in an oral health clinical trial. "
    "Proceedings of the AAAI Conference on Artificial Intelligence 39:28792-28800, 2025.",
}


def format_with_references(paragraphs: list[str]) -> str:
    """Join `paragraphs` and the references that they cite, as text for a manuscript."""
    return "\n\n".join([*paragraphs, *find_cited_references(paragraphs)])


def find_cited_references(paragraphs: list[str]) -> list[str]:
    """Return the full references that `paragraphs` cite, in alphabetical order."""
    return [
        reference
        for citation, reference in _REFERENCES.items()
        if any(citation in paragraph for paragraph in paragraphs)
    ]
