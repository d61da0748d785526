"""Keras models in the style of public examples, each with its PyTorch port.

`EXAMPLES[name](faulty)` returns the keyword arguments of `parity.check_port`. With `faulty=True`
the port has the one fault that the builder's docstring names. Otherwise it is correct.
"""

from tests.checks.examples import (
    generative,
    recommenders,
    segmentation,
    tabular,
    text,
    time_series,
    transfer,
    vision,
)

EXAMPLES = {
    example.__name__.removeprefix("build_"): example
    for example in [
        time_series.build_weather_lstm,
        time_series.build_sensor_convnet,
        time_series.build_anomaly_autoencoder,
        time_series.build_patient_visits_gru,
        tabular.build_card_fraud,
        tabular.build_census_income,
        tabular.build_house_prices,
        tabular.build_ticket_routing,
        vision.build_augmented_convnet,
        vision.build_mini_xception,
        vision.build_vision_transformer,
        vision.build_mixed_precision_convnext,
        vision.build_resnet_from_a_loader,
        segmentation.build_pet_unet,
        segmentation.build_lesion_dice,
        text.build_review_bilstm,
        text.build_topic_transformer,
        text.build_entity_tagger,
        text.build_miniature_gpt,
        recommenders.build_matrix_factorization,
        recommenders.build_two_towers,
        transfer.build_frozen_backbone,
        transfer.build_fine_tuning,
        generative.build_variational_autoencoder,
        generative.build_sparse_denoiser,
    ]
}
